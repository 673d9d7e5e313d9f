from hypothesis import given
from hypothesis import strategies as st

from pipelines.parsing.chunking import CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, split_into_chunks


@given(st.integers(1, 5000), st.integers(1, 64), st.sampled_from([CPU_CHUNK_SIZE, GPU_CHUNK_SIZE]))
def test_chunks_cover_each_image_once_and_shrink_toward_the_end(image_count, actor_count, max_size):
    indices = range(image_count)
    chunks = [indices[row_slice] for row_slice in split_into_chunks(image_count, actor_count, max_size)]
    assert [index for chunk in chunks for index in chunk] == list(indices)
    sizes = [len(chunk) for chunk in chunks]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] <= max_size
    assert sizes[-1] <= max_size // 4
    assert len(chunks) >= min(image_count, actor_count)
