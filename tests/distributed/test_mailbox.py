"""The exchange in shared memory, between real processes."""

import mmap
import multiprocessing
import random
import sys
from ctypes.util import find_library

import pytest

from turret.distributed.transport import mailbox
from turret.distributed.transport.mailbox import _CAPACITY, Mailbox, find_fence

LENGTHS = [0, 1, _CAPACITY - 1, _CAPACITY, _CAPACITY + 1, 2 * _CAPACITY, 3 * _CAPACITY + 7]
SIZE = 3


def message(worker, number):
    generator = random.Random(number * SIZE + worker)
    return generator.randbytes(generator.choice(LENGTHS))


def talk(memory, index):
    box = Mailbox(memory, index, SIZE, True, lambda: None)
    for number in range(60):
        assert box.exchange(message(index, number)) == [message(worker, number) for worker in range(SIZE)]
        if number % 3 == 0:
            box.arrive()
            box.catch_up()


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_messages_of_any_mix_of_lengths_arrive_whole(machine, monkeypatch):
    if machine == "aarch64":
        if sys.platform == "linux" and not find_library("atomic"):
            pytest.skip("needs libatomic")
        assert callable(find_fence(machine))
        monkeypatch.setattr(mailbox, "find_fence", lambda: find_fence(machine))
    memory = mmap.mmap(-1, Mailbox.bytes_needed(SIZE))
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=talk, args=(memory, index), daemon=True) for index in range(SIZE)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == [0] * SIZE
    finally:
        for process in processes:
            process.kill()


def test_waiting_ends_when_the_check_raises():
    def check():
        raise ConnectionError

    box = Mailbox(mmap.mmap(-1, Mailbox.bytes_needed(2)), 0, 2, False, check)
    box.arrive()
    with pytest.raises(ConnectionError):
        box.catch_up()
