import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from safetensors.numpy import load_file

import hyper_parallel as hp
from hyper_parallel.data.errors import StateError
from tests.corpus import take_steps
from tests.docs.pages import DOCS, first_missing, follow, read_page
from tests.docs.stand_ins import CHAT_MODEL, offline_environment, write_stand_ins
from tests.runs import read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A process of its own: the hub's client reads its settings as it is imported, and pytest's has threads."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in offline_environment(tmp_path_factory.mktemp("home")).items():
                patch.setenv(name, value)
            pool.submit(os.getpid).result()
        yield pool


@pytest.fixture
def followed(reader, tmp_path):
    """Follows a page in `tmp_path`, checks the output that it shows, and returns what each block printed."""

    def follow_page(name):
        write_stand_ins((DOCS / name).read_text(), tmp_path)
        printed = reader.submit(follow, DOCS / name, tmp_path).result()
        for block, text in zip(read_page(DOCS / name), printed, strict=True):
            assert first_missing(block.shown, text) is None, f"{block.commands} printed:\n{text}"
        return printed

    return follow_page


def test_fine_tuning_changes_the_model_twice_and_ends_with_one_that_answers(followed, tmp_path):
    answers = followed("guides/fine_tune.md")[-1]
    assert "sft: " in answers and "dpo: " in answers
    models = CHAT_MODEL, "outputs/sft/model", "outputs/dpo/model"
    assert len({load_file(tmp_path / name / "model.safetensors")["lm_head.weight"].tobytes() for name in models}) == 3
    assert read_metrics(tmp_path / "outputs/dpo", "margin")[-1] > 0
    assert read_metrics(tmp_path / "outputs/dpo", "accuracy")[-1] == 1


def test_the_repaired_mixture_loses_its_spike(followed, tmp_path):
    followed("guides/pretrain.md")
    runs = "first", "second"
    first, second = ({row["step"]: row["loss"] for row in read_metrics(tmp_path / "outputs" / run)} for run in runs)
    assert first[34] > 1.5 * first[33]
    assert max(second[step] / second[step - 1] for step in list(second)[1:]) < 1.2
    assert json.loads((tmp_path / "outputs/second/summary.json").read_text())["tokens_seen"]["books"] == 6010
    assert (max((tmp_path / "outputs/second/checkpoints").glob("step-*")) / "model.safetensors").exists()


def test_the_own_loop_resumes_on_one_rank_with_the_losses_of_an_unbroken_run(followed):
    resumed, unbroken = (
        [float(line.split()[-1]) for line in text.splitlines() if line.startswith("step ")]
        for text in followed("guides/own_trainer.md")[-3:-1]
    )
    assert resumed == pytest.approx(unbroken, abs=2e-4) and unbroken[3] < unbroken[0] - 0.5


def test_the_extensions_give_what_their_page_shows_and_resume_on_both_routes(followed, tmp_path, monkeypatch):
    followed("extending.md")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    parts = ["+experiment=reviews", "+data.data_transform._target_=rated.Rated", "packing._target_=packers.AtMostTwo"]
    parts += ["dataloader.global_batch_size=1", f"cache_dir={tmp_path}/cache"]

    def run(cache, state=None, most=None):
        with hp.build_dataloader(hp.compose_config([*parts, f"data.cache={cache}"], "conf")) as loader:
            if state:
                loader.load_state_dict(state)
            return take_steps(loader, most), loader.state_dict()

    whole, states = run(True)[0], {}
    assert sorted(len(row) for (row,) in whole) == [7, 20]
    for cache in (True, False):
        begun, states[cache] = run(cache, most=1)
        assert begun + run(cache, states[cache])[0] == whole
    (tmp_path / "reviews.xml").write_text((tmp_path / "reviews.xml").read_text().replace("lamp", "desk"))
    for cache, state in states.items():
        with pytest.raises(StateError):
            run(cache, state)


def test_only_what_varies_may_differ_from_the_page():
    shown = "Loss  3.7656 -> 1.0815\n…\nPadding  4.49%\nModel  …/model\n"
    assert first_missing(shown, "Steps 4\nLoss 6.8 -> 6.7\nTokens 9\nPadding 4.49%\nModel /a/model\n") is None
    assert first_missing(shown, "Loss 6.8 -> 6.7\nPadding 4.50%\nModel /a/model\n") == "Padding  4.49%"
    assert first_missing(shown, "Loss 6.8 -> 6.7\nModel /a/model\nPadding 4.49%\n") == "Model  …/model"
    assert first_missing(shown, "Loss nan -> nan\nPadding 4.49%\nModel /a/model\n") == "Loss  3.7656 -> 1.0815"
