"""The rules of torch's caching allocator that the emulation claims."""

import os

import pytest
import torch

pytestmark = [pytest.mark.nccl_only, pytest.mark.one_gpu, pytest.mark.world_size(1)]
MIB = 2**20


def block(mebibytes):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device="cuda")


def reserved():
    return torch.cuda.memory_reserved() // MIB


def configure(text):
    change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (change or torch.cuda.memory._set_allocator_settings)(text)


@pytest.mark.parametrize(("size", "segment"), [(0.01, 2), (1, 2), (1.5, 20), (9, 20), (10, 10), (10.5, 12)])
def test_the_size_of_a_segment(size, segment):
    block(size)
    assert (reserved(), torch.cuda.memory_allocated()) == (segment, 0)
    torch.cuda.empty_cache()
    assert reserved() == 0


def test_a_freed_block_is_split_and_its_parts_merge_again():
    block(60)
    parts = [block(20) for _ in range(3)]
    del parts[::2]
    torch.cuda.empty_cache()
    assert (reserved(), torch.cuda.memory_stats()["inactive_split_bytes.all.current"]) == (60, 40 * MIB)
    parts.clear()
    block(60)
    assert reserved() == 60


def test_each_stream_has_its_own_cache():
    block(30)
    with torch.cuda.stream(torch.cuda.Stream()):
        block(30)
    assert reserved() == 60


def test_a_recorded_block_is_kept_until_its_stream_has_passed():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
    block(30).record_stream(side)
    second = block(30)
    side.synchronize()
    third = block(30)
    assert reserved() == 60 and second.data_ptr() != third.data_ptr()


def test_the_cache_is_released_under_pressure_but_fragments_are_not():
    torch.cuda.set_per_process_memory_fraction(110 * MIB / torch.cuda.mem_get_info()[1])
    block(60), block(30)
    parts = [block(100).untyped_storage().nbytes(), *(block(10) for _ in range(10))]
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
    del parts[1::2]
    with pytest.raises(torch.OutOfMemoryError):
        block(20)


def test_an_expandable_segment_grows_in_pages():
    configure("expandable_segments:True")
    first, second = block(30), block(50)
    assert reserved() == 80
    del second
    block(65)
    assert reserved() == 100
    torch.cuda.empty_cache()
    assert reserved() == 40 and first.is_cuda


def test_blocks_above_max_split_size_stay_whole():
    configure("max_split_size_mb:40")
    block(100)
    block(30)
    assert reserved() == 130


def test_a_private_pool_shares_nothing():
    block(30)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        held = block(30)
    assert reserved() == 60 and len(pool.snapshot()) == 1
    del held


def test_a_long_sort_takes_more_than_its_results():
    results = torch.rand(MIB, device="cuda").sort()
    assert torch.cuda.max_memory_allocated() > 2 * sum(each.nbytes for each in results)


def test_cublas_keeps_a_workspace_for_each_stream():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:2"
    matrix, side = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for stream in side, side, torch.cuda.current_stream():
        with torch.cuda.stream(stream):
            matrix @ matrix
    assert torch.cuda.memory_allocated() // MIB == 16
