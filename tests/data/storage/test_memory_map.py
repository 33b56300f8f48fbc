import faulthandler
import multiprocessing
import os
import signal

import numpy as np
import pytest

from hyper_parallel.data.errors import StoreError
from hyper_parallel.data.indexed import IndexedDataset, IndexedWriter
from tests.corpus import make_loader, take_steps


@pytest.fixture
def dataset(tmp_path):
    with IndexedWriter(tmp_path / "a", np.int32) as writer:
        writer.add_documents(np.arange(1, 100_001), [10] * 10_000)
    dataset = IndexedDataset(str(tmp_path / "a"))
    assert dataset[0]["input_ids"][0] == 1
    yield dataset
    (tmp_path / "a.bin").unlink()  # the mapping may outlive the test, and would be blamed in another


@pytest.mark.parametrize("size", [0, 399_000], ids=["emptied", "cut within its last page"])
def test_a_mapped_file_that_shrinks_is_named(dataset, tmp_path, size):
    with make_loader(dataset) as loader:
        take_steps(loader, 1)
        os.truncate(tmp_path / "a.bin", size)
        with pytest.raises(StoreError, match=f"{tmp_path}/a.bin has shrunk from 400,000"):
            take_steps(loader, 1)


def exit_code_of(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join()
    return child.exitcode


def test_a_read_that_no_check_preceded_ends_with_the_name_too(dataset, tmp_path, capfd):
    os.truncate(tmp_path / "a.bin", 0)
    assert exit_code_of(lambda: dataset[9000]["input_ids"].sum()) == 1
    assert f"Error: {tmp_path}/a.bin has shrunk" in capfd.readouterr().err


def test_a_handler_that_came_after_the_first_mapping_does_not_hide_the_name(dataset, tmp_path):
    def fail():
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        IndexedDataset(str(tmp_path / "a"))[0]
        os.truncate(tmp_path / "a.bin", 0)
        dataset[9000]["input_ids"].sum()

    assert exit_code_of(fail) == 1


def test_any_other_bus_error_is_left_to_the_system(dataset, tmp_path):
    def fail():
        with open(os.devnull, "w") as nowhere:
            faulthandler.disable()  # pytest's would print the stack
            IndexedDataset(str(tmp_path / "a"))[0]
            faulthandler.enable(nowhere)
            IndexedDataset(str(tmp_path / "a"))[0]  # each handler now has the other as its former one
            signal.raise_signal(signal.SIGBUS)

    assert exit_code_of(fail) == -signal.SIGBUS
