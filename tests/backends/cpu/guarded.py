import numpy as np
import pytest

from minidl.backends.cpu import jobs, plan, program, storage

MARK = 0x7FC0BEEF  # a NaN that no arithmetic on ordinary values gives
MARGIN = 1024


@pytest.fixture
def guarded(monkeypatch):
    """Fills memory with NaN, and afterwards checks the margins around it and the line after each buffer."""
    blocks, guards = [], []
    allocate, place = storage.allocate, storage.place

    def marked(size):
        blocks.append(allocate(size + 2 * MARGIN).view(np.uint32))
        blocks[-1][:] = MARK
        guards.extend([blocks[-1][:MARGIN], blocks[-1][-MARGIN:]])
        guards.extend(blocks[-1][MARGIN + end - 16 : MARGIN + end] for end in ends.get(size, []))
        return blocks[-1][MARGIN:-MARGIN].view(np.float32)

    def noted(buffers, reuse):
        offsets, total = place(buffers, reuse)
        ends[total] = [offsets[key] + life.size for key, life in buffers.items() if life.size and not reuse]
        return offsets, total

    ends = {}
    monkeypatch.setattr(storage, "allocate", marked)
    monkeypatch.setattr(storage, "place", noted)
    # Test graphs are tiny, and would otherwise never be split among threads.
    monkeypatch.setattr(program, "WORTH_THREADS", 1)
    monkeypatch.setattr(plan, "WORTH_A_TASK", 1)
    monkeypatch.setattr(jobs, "WORTH_A_TASK", 200)
    yield
    assert all((guard == MARK).all() for guard in guards)
