from pipelines.cluster.driver import describe_root_cause


def test_describe_root_cause_skips_the_wrappers_and_notes_of_ray():
    message = (
        'ray::MapWorker()\n  File "a.py", line 1\nFileNotFoundError: weights\n\n'
        "The above exception was the direct cause of the following exception:\n\n"
        "ray.exceptions.UserCodeException: UDF failed.\nTo change retry attempts, configure DataContext."
    )
    assert describe_root_cause(RuntimeError(message)) == "FileNotFoundError: weights"
    assert describe_root_cause(MemoryError()) == "MemoryError()"
