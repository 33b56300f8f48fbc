"""`data=omni` through the whole loader."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import hyper_parallel as hp
from hyper_parallel.data.errors import RecordError, StoreError
from hyper_parallel.data.omni.demo import demo_processor
from hyper_parallel.modeling.loss import loss_share
from hyper_parallel.tasks.cli import run_job
from hyper_parallel.trainer.models import build_tiny_model
from tests.data.omni.media import chat, noise, write_album, write_records
from tests.object_store import store as store
from tests.ranks import run_ranks
from tests.runs import read_metrics
from tests.tasks.configs import compose


@pytest.fixture
def album(tmp_path, cache_dir):
    path = write_album(tmp_path, 32)
    sizes = ["packing.seq_len=96", "packing.window=20", "dataloader.global_batch_size=4"]
    return ["data=omni", f"data.path={path}", f"cache_dir={cache_dir}", *sizes]


def open_loader(overrides, **ranks):
    return hp.build_dataloader(compose(overrides), **ranks)


def rows_of(batch):
    """Each row's ids, labels and positions, and the sum of the pixels that its placeholders stand for."""
    features = batch.get("pixel_values", torch.zeros(0, 4)).split((4 * (batch["input_ids"] == -200).sum(1)).tolist())
    fields = batch["input_ids"], batch["labels"], batch["position_ids"].transpose(0, 1)
    return [(*(field[row].tolist() for field in fields), own.double().sum().item()) for row, own in enumerate(features)]


def steps_of(overrides, ranks=1, state=None):
    steps = {}
    for rank in range(ranks):
        loader = open_loader(overrides, dp_rank=rank, dp_size=ranks)
        if state:
            loader.load_state_dict(state)
        for number, batch in enumerate(loader):
            steps.setdefault(number // loader.micro_batches_per_step, []).extend(rows_of(batch))
        loader.close()
    return [sorted(rows) for rows in steps.values()]


@pytest.mark.slow
def test_the_steps_do_not_depend_on_ranks_workers_or_a_resume(album):
    steps = steps_of(album)
    assert sum(row[0].count(-200) > 0 for step in steps for row in step) > 8
    assert steps_of([*album, "dataloader.micro_batch_size=2"], ranks=2) == steps
    assert steps_of([*album, "dataloader.num_workers=2"]) == steps
    loader = open_loader(album)
    for _ in zip(range(8), loader, strict=False):
        pass
    state = json.loads(json.dumps(loader.state_dict()))
    loader.close()
    assert steps_of(album, ranks=4, state=state) == steps[2:]


def test_a_rank_decodes_only_its_own_images(album, monkeypatch):
    from hyper_parallel.data.omni.decoder import MediaDecoder

    decoded, decode = [], MediaDecoder.image
    monkeypatch.setattr(
        MediaDecoder, "image", lambda self, reference: decoded.append(reference) or decode(self, reference)
    )
    loader = open_loader([*album, "dataloader.use_background_prefetcher=false"], dp_rank=1, dp_size=4)
    assert sum(len(batch.get("image_grid_thw", ())) for batch in loader) == len(decoded) > 0


@pytest.mark.slow
def test_media_that_fail_after_planning_are_named_or_become_counted_padding(album, tmp_path):
    before = [list(open_loader(album, dp_rank=rank, dp_size=2)) for rank in range(2)]
    (tmp_path / "5-1.png").write_bytes((tmp_path / "5-1.png").read_bytes()[:300])
    with pytest.raises(RecordError, match=r"line 6 of .*album\.jsonl.*5-1\.png"):
        list(open_loader(album))
    loaders = [open_loader([*album, "data.on_error=skip"], dp_rank=rank, dp_size=2) for rank in range(2)]
    pairs = [pair for old, loader in zip(before, loaders, strict=True) for pair in zip(old, loader, strict=True)]
    assert all(old["num_items_in_batch"] == new["num_items_in_batch"] for old, new in pairs)
    lost = sum(int(old["packing_length"] - new["packing_length"]) for old, new in pairs)
    assert sum(loader.stats.lost_samples for loader in loaders) == 1
    assert (
        sum(loader.stats.lost_tokens for loader in loaders) == lost == loaders[0].source.metadata(np.array([5])).tokens
    )


def test_a_long_sample_is_cut_after_its_media_or_dropped(tmp_path, cache_dir):
    noise(112, 112).save(tmp_path / "a.png")
    records = [chat("<image>", "word " * 99, images=["a.png"]), chat("<image>" * 4, "Four.", images=["a.png"] * 4)]
    path = write_records(tmp_path / "a.jsonl", records)
    options = ["data=omni", f"data.path={path}", f"cache_dir={cache_dir}"]
    whole = open_loader([*options, "packing.default_seq_len=48"])
    assert sum(batch["packing_length"] > 48 for batch in whole) == 2 and whole.stats.dropped_tokens == 0
    loader = open_loader([*options, "packing.seq_len=48", "packing.oversized=cut"])
    (batch,) = (batch for batch in loader if batch["packing_length"])
    assert batch["packing_length"] == 48 and (batch["input_ids"] == -200).sum() * 4 == len(batch["pixel_values"]) == 64
    assert batch["num_items_in_batch"] == (batch["labels"] != -100).sum()
    assert (loader.stats.truncated_samples, loader.stats.dropped_samples) == (1, 1)


def test_a_cap_on_patches_bounds_each_row(album):
    def patches(*overrides):
        return [
            len(batch.get("pixel_values", ())) for batch in open_loader([*album, "packing.seq_len=256", *overrides])
        ]

    free, capped = patches(), patches("packing.max_patches=96")
    assert max(capped) <= 96 < max(free) and sum(capped) == sum(free)


def test_media_blend_with_text_in_the_same_rows(album, tmp_path, cache_dir):
    text = write_records(tmp_path / "text.jsonl", [{"text": f"Plain text {number}."} for number in range(32)])
    sources = f"{{pictures:{{type:omni,path:{tmp_path}/album.jsonl,weight:1}},web:{{type:text,path:{text},weight:1}}}}"
    overrides = ["data=blend", f"+data.sources={sources}", f"tokenizer.name={demo_processor(cache_dir)}", *album[2:]]
    loader = open_loader(overrides)
    model, mixed = build_tiny_model(dataset=loader.source, hidden_size=16, layers=1), 0
    end_of_text = loader.source.media_layout.processor.tokenizer.eos_token_id
    for batch in loader:
        model_inputs, loss_inputs = loader.get_batch(batch)
        assert model_inputs["position_ids"].shape == (4, 1, 96)
        assert loss_share(model, model_inputs, loss_inputs).isfinite()
        mixed += "pixel_values" in batch and end_of_text in batch["input_ids"]
    assert mixed


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("fault", "said"), [("error", "HTTP 500"), ("denied", "Access is denied")])
def test_media_come_from_a_store_whose_outage_is_never_a_bad_record(album, tmp_path, store, fault, said):
    write_album(tmp_path, 8)
    local = steps_of(album)
    remote = [*album, f"data.path={store.upload(tmp_path, 's3')}/album.jsonl", *store.overrides, "storage.retries=0"]
    remote += ["data.on_error=skip", "+storage.options.config_kwargs.retries.total_max_attempts=1"]
    for _ in ("measuring", "reading"):
        store.proxy.fail(fault, 1000, containing=".png")
        with pytest.raises(StoreError, match=said):
            steps_of(remote)
        store.proxy.reset()
        assert steps_of(remote) == local != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields"), [("vision", {"pixel_values", "pixel_values_videos"}), ("audio", {"input_features"})]
)
def test_the_examples_train(cache_dir, kind, fields):
    make = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "omni" / "make_media.py"))["make"]
    overrides = [*make(cache_dir / f"example-{kind}")[kind], f"cache_dir={cache_dir}", "dataloader.global_batch_size=1"]
    loader = open_loader(overrides)
    ((model_inputs, loss_inputs),) = map(loader.get_batch, loader)
    assert fields <= model_inputs.keys()
    model = build_tiny_model(dataset=loader.source, hidden_size=32, layers=1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(6):
        losses.append(loss_share(model, model_inputs, loss_inputs))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 1


@pytest.mark.slow
def test_the_demo_trains_with_a_falling_loss(tmp_path, cache_dir):
    sizes = ["packing.seq_len=160", "dataloader.global_batch_size=2", "train.max_steps=8"]
    run_job(hp.compose_config(["data=omni", f"cache_dir={cache_dir}", *sizes]), tmp_path / "run")
    losses = read_metrics(tmp_path / "run", "loss")
    assert losses[-1] < losses[0] - 1


def test_a_runs_summary_counts_skipped_and_lost_media(album, tmp_path, tmp_path_factory):
    (tmp_path / "0-0.png").unlink()
    (tmp_path / "5-1.png").write_bytes((tmp_path / "5-1.png").read_bytes()[:300])
    overrides = [*album, f"data.path={tmp_path}", "data.on_error=skip", "model=none", "train.epochs=1"]
    summary = run_job(hp.compose_config(overrides), tmp_path_factory.mktemp("run"))
    assert (summary["skipped_records"], summary["lost_samples"]) == (1, 1)


class Painter:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, record):
        prompt = self.tokenizer.encode(record["messages"][1]["content"])
        return [{"input_ids": [*prompt, -201, -201], "canvas": np.ones((1, 5))}]


def test_a_transform_its_fields_and_its_output_ids_come_from_the_config(album, cache_dir, logged):
    overrides = [
        f"tokenizer.name={demo_processor(cache_dir)}",
        f"+data.data_transform={{_target_:{__name__}.Painter}}",
        "+data.output_token_ids.image=3000",
        "+dataloader.pack_fn.field_dims.canvas=0",
        "data.max_frames=4",
    ]
    loader = hp.build_dataloader(hp.compose_config([*album, *overrides]))
    assert [message.split()[0] for message in logged if "is not passed" in message] == ["data.max_frames"]
    inputs = [dict.__or__(*loader.get_batch(batch)) for batch in loader]
    assert sum((each["shift_labels"] == 3000).sum() for each in inputs) == 64
    assert sum(len(each.get("canvas", ())) for each in inputs) == 32


def read_on_a_mesh(overrides, meshes):
    from torch.distributed.device_mesh import init_device_mesh

    results = []
    for names, layout in meshes:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if names else None
        loader = open_loader(
            [*overrides, f"parallel.cp_layout={layout}", *([] if names else ["parallel.cp=2"])], mesh=mesh
        )
        inputs = [dict.__or__(*loader.get_batch(batch)) for batch in loader]
        results.append((loader.dp_rank, [{name: np.asarray(value) for name, value in each.items()} for each in inputs]))
        loader.close()
    return results


@pytest.mark.slow
def test_four_processes_on_a_mesh_share_out_replicas_and_context(album):
    album = [*album, "packing.seq_len=97"]
    loaders = [open_loader(album, dp_rank=rank, dp_size=2) for rank in range(2)]
    wholes = [[dict.__or__(*loader.get_batch(batch)) for batch in loader] for loader in loaders]
    meshes = [(("dp", "cp"), "per_document"), (("cp", "dp"), "zigzag"), (None, "contiguous"), (("pp", "dp"), "zigzag")]
    results = run_ranks(4, read_on_a_mesh, album, meshes)
    replicas = [[0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 0, 1]]
    for ranks, expected in zip(zip(*results, strict=True), replicas, strict=True):
        assert [replica for replica, _ in ranks] == expected
        is_sliced = "cp_token_index" in ranks[0][1][0]
        for replica, batches in enumerate(wholes):
            for whole, *parts in zip(batches, *(inputs for owner, inputs in ranks if owner == replica), strict=True):
                assert all(np.array_equal(part.get("pixel_values"), whole.get("pixel_values")) for part in parts)
                for name in "input_ids", "shift_labels", "position_ids", "mm_token_type_ids":
                    found = [part[name] for part in parts]
                    if is_sliced:
                        places = np.concatenate([part["cp_token_index"][0] for part in parts])
                        found = [np.concatenate(found, -1)[..., np.argsort(places)[(places < 0).sum() :]]]
                    assert all(np.array_equal(each, whole[name]) for each in found)
        targets = np.array([[each["loss_mask"].sum() for each in inputs] for _, inputs in ranks])
        counts = [(1 if is_sliced else 2) * each["num_items_in_batch"] for each in ranks[0][1][::2]]
        assert targets.sum(0).reshape(-1, 2).sum(1).tolist() == counts
