"""The release stored `labels` equal to `input_ids` as a mask. Where it cut nothing, its states are still right."""

import json

from tests.stored.cases import HERE, next_batches, open_loader

CASE = HERE / "v1_more/plain_labels.json"


def plain_loader(folder):
    records = [{"input_ids": (ids := list(range(n, n + 2 + n % 9))), "labels": ids} for n in range(60)]
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return open_loader(["data=text", f"data.path={folder}/a.jsonl"], folder)


def test_a_state_of_plain_labels_goes_on_with_its_rows(tmp_path):
    stored = json.loads(CASE.read_text())
    with plain_loader(tmp_path) as loader:
        loader.load_state_dict(stored["state"])
        assert next_batches(loader, 4) == stored["batches"]
