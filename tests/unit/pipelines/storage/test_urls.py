import pytest

from egmodel.errors import EgparseError
from pipelines.storage import resolve_path


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/x", "https://127.0.0.1/a.jpg?X-Amz-Signature=hunter2"]
)
def test_resolve_path_rejects_credentials_without_printing_them(url):
    with pytest.raises(EgparseError) as error_info:
        resolve_path(url)
    assert "hunter2" not in str(error_info.value)
