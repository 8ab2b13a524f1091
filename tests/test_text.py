import tracemalloc

from proberlib.text import read_up_to


def test_a_small_file_takes_little_memory_whatever_the_limit(tmp_path):
    (path := tmp_path / "small").write_bytes(b"x" * 100_000)
    tracemalloc.start()
    try:
        data = read_up_to(path, 256 << 20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(data), peak < 1 << 20) == (100_000, True)
