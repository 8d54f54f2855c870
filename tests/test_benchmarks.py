"""Preparing miniature copies of the benchmarks, downloaded from a server on loopback."""

import errno
import gzip
import io
import json
import shutil
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import (
    IMAGE_COUNT,
    TINY_FLAGS,
    make_tiny_boxes,
    make_tiny_features,
    make_tiny_split,
    read_json,
    run_command,
    write_json,
)
from eval_helpers import run_eval
from raw_files import (
    ROOT,
    install_fake_encoder,
    list_converted_features,
    make_photo_bytes,
    make_tsv_row,
)
from test_coco_labels import LABEL_FILES

from common import train
from common.datasets import download
from common.datasets.benchmarks import BENCHMARKS
from common.datasets.dataset import load_dataset
from common.datasets.input_files import close_archives
from eval import LENIENT_NORMALIZERS, OFFICIAL_NORMALIZERS

TRAIN_IDS = range(1000, 1200)
VAL_IDS = range(2000, 2065)
CP_TEST_IDS = range(1150, 1200)
CP_TRAIN_IDS = [*TRAIN_IDS[:150], *VAL_IDS]
PUBLISHED_BENCHMARKS = dict(BENCHMARKS)
CPV2 = PUBLISHED_BENCHMARKS["cpv2"]
SPLIT_SIZES = {
    "cpv1": (215, 50),
    "cpv2": (215, 50),
    "cpv2-boxes": (215, 50),
    "v2": (200, 65),
    "gqa": (None, 65),
    "slake-cp": (200, 40, 25),
}


def encode_json(value):
    return json.dumps(value).encode()


def make_gqa_rows(question_ids):
    return {
        f"0{question['question_id']}": {
            "imageId": f"n{question['image_id']}",
            "question": question["question"],
            "answer": annotation["multiple_choice_answer"],
            "types": {"structural": "query"},
        }
        for question, annotation in zip(*make_tiny_split(question_ids))
    }


def make_slake_rows(question_ids):
    return [
        {
            **question,
            "img_name": f"xmlab{question['image_id']}/source.jpg",
            "answer": annotation["multiple_choice_answer"],
            "answer_type": "CLOSED" if annotation["answer_type"] == "yes/no" else "OPEN",
        }
        for question, annotation in zip(*make_tiny_split(question_ids))
    ]


def make_tsv_bytes(image_indices, format_id=int, feature_offset=0):
    features = make_tiny_features() + feature_offset
    boxes = make_tiny_boxes()
    return b"".join(make_tsv_row(format_id(i), features[i], boxes[i], True) for i in image_indices)


def make_zip_bytes(content_by_name):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return stream.getvalue()


def make_question_contents():
    """Return the uncompressed content of each benchmark's question files, by remote file."""
    train_questions, train_annotations = make_tiny_split(TRAIN_IDS)
    val_questions, val_annotations = make_tiny_split(VAL_IDS)
    vqa_files = [
        {"questions": train_questions},
        {"questions": val_questions},
        {"annotations": train_annotations},
        {"annotations": val_annotations},
    ]
    sample_files = [{"questions": (train_questions + val_questions)[i::3]} for i in range(3)]
    sample_files += [{"annotations": (val_annotations + train_annotations)[i::3]} for i in range(3)]
    test_id_file = dict.fromkeys(map(str, CP_TEST_IDS), "other")
    id_ranges = TRAIN_IDS, VAL_IDS[:40], VAL_IDS[40:]
    files_by_benchmark = {
        "cpv1": [*vqa_files, test_id_file],
        "cpv2": [*vqa_files, test_id_file],
        "minicp": [*sample_files, test_id_file],
        "v2": [*vqa_files, list(VAL_IDS[:20]), list(VAL_IDS[20:25])],
        "gqa": list(map(make_gqa_rows, id_ranges)),
        "slake-cp": list(map(make_slake_rows, id_ranges)),
    }
    contents = {}
    for name, files in files_by_benchmark.items():
        contents.update(zip(PUBLISHED_BENCHMARKS[name].question_files, map(encode_json, files)))
    return contents


def make_photo_archives():
    slake_photos = {
        f"imgs/xmlab{index}/{name}": make_photo_bytes(index)
        for index in range(1, IMAGE_COUNT)
        for name in ("source.jpg", "mask.png")
    }
    archives = {"imgs.zip": make_zip_bytes(slake_photos)}
    for split, ids in (("train2014", range(9, IMAGE_COUNT)), ("val2014", [42, *range(9)])):
        photos = {f"{split}/COCO_{split}_{i:012}.jpg": make_photo_bytes(i) for i in ids}
        archives[f"{split}.zip"] = make_zip_bytes(photos)
    return archives


def make_published_files():
    """Return the bytes that the server returns for each file name."""
    gqa_train, gqa_testdev = PUBLISHED_BENCHMARKS["gqa"].features
    contents = make_question_contents() | {
        CPV2.glove[0]: b"dog 1 2 3 4 5 6\n",
        CPV2.features[0]: make_tsv_bytes(range(30)),
        CPV2.features[1]: make_tsv_bytes(range(30, IMAGE_COUNT)),
        gqa_train: make_tsv_bytes(range(IMAGE_COUNT), "n{}".format),
        gqa_testdev: make_tsv_bytes(range(5), "n{}".format, feature_offset=1),
    }
    files = make_photo_archives() | {"coco2017labels.zip": make_zip_bytes(LABEL_FILES)}
    for remote, content in contents.items():
        if remote.name.endswith(".zip"):
            files[remote.name] = make_zip_bytes({f"directory/{remote.required_name}": content})
        elif remote.name.endswith(".gzip"):
            files[remote.name] = gzip.compress(content)
        else:
            files[remote.name] = content
    return files


@pytest.fixture
def server(monkeypatch):
    """Serve `.files` in place of every benchmark's URLs, and record `.requested_names`."""
    state = SimpleNamespace(files=make_published_files(), requested_names=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            state.requested_names.append(name)
            if name not in state.files:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", len(state.files[name]))
            self.end_headers()
            self.wfile.write(state.files[name])

        def log_message(self, *_):
            pass

    http_server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
    state.url = f"http://127.0.0.1:{http_server.server_port}"

    def redirect_remotes(remotes):
        return tuple(r._replace(url=f"{state.url}/{r.name}", digest="") for r in remotes)

    for name, benchmark in PUBLISHED_BENCHMARKS.items():
        local_benchmark = benchmark._replace(
            split_sizes=SPLIT_SIZES.get(name, ()),
            question_files=redirect_remotes(benchmark.question_files),
            features=redirect_remotes(benchmark.features),
            photos=redirect_remotes(benchmark.photos),
            glove=redirect_remotes(benchmark.glove),
        )
        monkeypatch.setitem(BENCHMARKS, name, local_benchmark)
    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", 0)
    set_free_bytes(monkeypatch, 10**12)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield state
    http_server.shutdown()
    http_server.server_close()


def set_free_bytes(monkeypatch, byte_count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=byte_count))


def list_requested_features(server):
    return [name for name in server.requested_names if "obj36" in name]


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_cpv2_is_rebuilt_from_its_test_ids(server, capsys):
    run_command("data", "cpv2")
    assert capsys.readouterr().out.startswith("cpv2 needs about 26.0 GB of downloads and 44.9 GB")
    dataset = load_dataset("cpv2", ROOT)
    assert dataset.train.ids.tolist() == CP_TRAIN_IDS
    assert dataset.test.ids.tolist() == list(CP_TEST_IDS)
    assert list(dataset.glove) == ["dog"]
    assert (dataset.min_count, dataset.question_length) == (9, 14)
    assert dataset.benchmark.tokenizer_rule == "genb" and dataset.benchmark.uses_paper_settings
    assert dataset.test.annotations.normalizers is OFFICIAL_NORMALIZERS
    run_command("genb", *TINY_FLAGS, "--data", "cpv2", "--out", "out")
    assert read_json("out/metrics.json")["test"]["split"] == "VQA-CP v2 test"


def test_features_are_shared_after_downloads_are_deleted(server):
    run_command("data", "cpv2")
    server.requested_names.clear()
    run_command("data", "cpv1")
    shutil.rmtree("data/_downloads")
    run_command("data", "v2", "--features", "data/cpv2")
    assert not list_requested_features(server)
    assert len(list_converted_features()) == 2
    run_command("updn", *TINY_FLAGS, "--data", "v2", "--out", "out")
    counts = read_json("out/metrics.json")["test"]["counts"]
    assert (counts["counterexamples"], counts["easy"]) == (20, 40)


def test_gqa_prefers_testdev_features_and_scores_head_and_tail(server, capsys):
    run_command("data", "gqa")
    features = load_dataset("gqa", ROOT).features
    assert len(features.index_by_id) == IMAGE_COUNT
    assert np.array_equal(features.get_by_id("n0"), (make_tiny_features()[0] + 1).astype("f2"))
    run_command("updn", *TINY_FLAGS, "--data", "gqa", "--out", "source")
    run_command("tds", "--ckpt", "source", "--out", "out")
    score = read_json("out/metrics.json")["test"]
    assert score["counts"] == {"tail": 25, "head": 40}
    assert score["split"] == "GQA-OOD testdev"
    assert read_json("out/results.json")[0]["questionId"] == "02000"
    annotation_paths = Path("data/_downloads").glob("ood*")
    file_score = run_eval(
        capsys, "--results", "out/results.json", "--annotations", *annotation_paths
    )
    assert file_score["mean"] == pytest.approx(score["mean"])


def test_original_vqa_cp_files_replace_downloads(server, raw_directory):
    train_questions, train_annotations = make_tiny_split(range(215))
    test_questions, test_annotations = make_tiny_split(range(300, 350))
    contents = train_questions, test_questions, train_annotations, test_annotations
    for name, rows in zip(CPV2.original_file_names, contents):
        write_json(raw_directory / name, rows)
    run_command("data", "cpv2", "--from", raw_directory)
    assert server.requested_names == ["glove.6B.zip"]
    assert load_dataset("cpv2", ROOT).test.ids[0] == 300


@pytest.mark.parametrize("name", ["cpv2", "cpv2-boxes"])
def test_wrong_split_size_is_rejected_before_features_download(server, get_command_error, name):
    server.files["qid2type_cpv2.json"] = encode_json({"1000": "other"})
    assert "has 215 questions, but these files contain 264" in get_command_error("data", name)
    assert not list_requested_features(server)
    assert "coco2017labels.zip" not in server.requested_names


def test_disk_estimate_includes_local_features(server, get_command_error, monkeypatch):
    for remote in CPV2.features:
        with write_file(f"mine/{remote.required_name}", b"").open("wb") as stream:
            stream.truncate(10**9)  # a sparse file
    set_free_bytes(monkeypatch, 2e9)
    assert "2.0 GB is free" in get_command_error("data", "cpv2", "--from", "mine")


def test_full_disk_is_rejected_before_any_download(server, get_command_error, monkeypatch):
    set_free_bytes(monkeypatch, 30e9)
    assert "30.0 GB is free" in get_command_error("data", "cpv2")
    assert not server.requested_names


@pytest.mark.parametrize("name", ["cpv2", "cpv2-boxes", "minicp", "slake-cp"])
def test_training_without_terminal_downloads_nothing(server, get_command_error, name):
    assert get_command_error("genb", "--data", name).endswith(f"data.py {name}")
    assert not server.requested_names


@pytest.mark.parametrize("reply", ["y\n", "\n", ""])
def test_training_on_terminal_asks_before_download(server, get_command_error, monkeypatch, reply):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: reply))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    if reply == "y\n":
        run_command("genb", *TINY_FLAGS, "--data", "cpv2", "--out", "out")
        assert read_json("out/metrics.json")["test"]["questions"] == 50
    else:
        assert "not prepared" in get_command_error("genb", "--data", "cpv2")
        assert not server.requested_names


def test_http_404_suggests_manual_copy_and_mirror_works(server, get_command_error):
    content = server.files.pop("val2014_obj36.zip")
    message = get_command_error("data", "cpv2")
    assert "HTTP 404" in message and " data/_downloads/val2014_obj36.zip" in message
    assert "add --encoder facebook/dinov2-small" in message
    write_file("data/_downloads/val2014_obj36.zip", content)
    Path("data/_downloads/glove.6B.zip").unlink()
    server.files["copy/glove.6B.zip"] = server.files["glove.6B.zip"]
    server.requested_names.clear()
    run_command("data", "cpv2", "--mirror", f"{server.url}/copy/")
    assert server.requested_names == ["copy/glove.6B.zip"]


def test_only_missing_feature_file_is_downloaded(server):
    write_file("mine/train2014_obj36.tsv", make_tsv_bytes(range(30)))
    write_file("mine/vg_gqa_obj36.tsv", make_tsv_bytes(range(IMAGE_COUNT), feature_offset=1))
    run_command("data", "cpv2", "--from", "mine")
    assert list_requested_features(server) == ["val2014_obj36.zip"]
    features = load_dataset("cpv2", ROOT).features
    assert np.array_equal(features.get_by_id("0"), make_tiny_features()[0].astype("f2"))


def test_per_image_feature_files_prevent_download(server):
    Path("mine/rcnn").mkdir(parents=True)
    for index, features in enumerate(make_tiny_features()):
        np.save(f"mine/rcnn/{index}.npy", features)
    run_command("data", "cpv2", "--from", "mine")
    assert len(load_dataset("cpv2", ROOT).features.index_by_id) == IMAGE_COUNT
    assert not list_requested_features(server)


@pytest.mark.parametrize("name", ["trainval.zarr/.zgroup", "trainval_features/9.bin", "val36.hdf5"])
def test_unreadable_features_prevent_download(server, get_command_error, name):
    write_file(f"mine/{name}", b"\0")
    assert name.split("/")[0] in get_command_error("data", "cpv2", "--from", "mine")
    assert not server.requested_names


def overwrite_bytes(content):
    return content[:500] + b"AAAA" + content[504:]


@pytest.mark.parametrize("corrupt", [overwrite_bytes, lambda content: content[:50]])
@pytest.mark.parametrize("name", ["val2014_obj36.zip", "qid2type_cpv2.json"])
def test_corrupt_download_is_downloaded_again(server, name, corrupt):
    path = write_file(ROOT / "_downloads" / name, corrupt(server.files[name]) + b"]")
    run_command("data", "cpv2")
    assert path.read_bytes() == server.files[name]
    assert server.requested_names.count(name) == 1


def test_unsupported_compression_and_io_error_keep_download(server, get_command_error, monkeypatch):
    content = bytearray(server.files["val2014_obj36.zip"])
    content[content.rindex(b"PK\1\2") + 10] = 9  # Deflate64, which Windows uses for large files
    path = write_file(ROOT / "_downloads/val2014_obj36.zip", content)
    assert "compression method" in get_command_error("data", "cpv2")

    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    close_archives()  # as in a new process
    monkeypatch.setattr(zipfile, "_EndRecData", raise_io_error)
    assert "Input/output error" in get_command_error("data", "cpv2")
    assert path.read_bytes() == content
    assert path.name not in server.requested_names


def test_file_that_is_corrupt_on_server_is_downloaded_twice(server, get_command_error):
    truncated_tsv = make_tsv_bytes(range(30, 40))[:-9]
    server.files["val2014_obj36.zip"] = make_zip_bytes({"val2014_obj36.tsv": truncated_tsv})
    assert "truncated or corrupt" in get_command_error("data", "cpv2")
    assert server.requested_names.count("val2014_obj36.zip") == 2


def test_corrupt_file_in_input_directory_is_not_deleted(server, get_command_error):
    path = write_file("mine/val2014_obj36.zip", overwrite_bytes(server.files["val2014_obj36.zip"]))
    assert "truncated or" in get_command_error("data", "cpv2", "--from", "mine")
    assert path.exists()


def test_minicp_is_split_by_cpv2_test_ids(server):
    test_ids = json.loads(server.files["qid2type_cpv2.json"]) | {"7": "outside the sample"}
    server.files["qid2type_cpv2.json"] = encode_json(test_ids)
    run_command("data", "minicp")
    dataset = load_dataset("minicp", ROOT)
    assert dataset.train.ids.tolist() == CP_TRAIN_IDS
    assert dataset.test.ids.tolist() == list(CP_TEST_IDS)
    assert dataset.benchmark.is_vqa_or_gqa and not dataset.benchmark.uses_paper_settings
    assert dataset.test.annotations.normalizers is OFFICIAL_NORMALIZERS
    assert dataset.title == "minicp (on boxes)"
    run_command("data", "minicp", "--from", "data/_downloads", "--root", "other")
    assert load_dataset("minicp", Path("other")).fingerprint == dataset.fingerprint
    assert len(server.requested_names) == 8
    assert not (ROOT / "_minicp").exists()


def test_cpv2_boxes_has_all_questions_and_small_defaults(server, capsys, monkeypatch):
    monkeypatch.setattr(train, "LARGE_DATASET_SIZE", 100)
    run_command("data", "cpv2-boxes")
    assert capsys.readouterr().out.startswith("cpv2-boxes needs about 132 MB of downloads")
    assert not list_requested_features(server)
    dataset = load_dataset("cpv2-boxes", ROOT)
    assert dataset.train.ids.tolist() == CP_TRAIN_IDS
    assert dataset.test.ids.tolist() == list(CP_TEST_IDS)
    assert len(dataset.features.index_by_id) == IMAGE_COUNT
    run_command("genb", "--data", "cpv2-boxes", "--epochs", 1, "--out", "out")
    metrics = read_json("out/metrics.json")
    assert metrics["test"]["split"] == "VQA-CP v2 test (on boxes)"
    assert metrics["flags"]["hidden"] < 200


def test_slake_cp_is_encoded_from_photos(server, get_command_error, monkeypatch):
    install_fake_encoder(monkeypatch)
    assert "xmlab0/source.jpg" in get_command_error("data", "slake-cp")
    run_command("data", "slake-cp", "--skip-missing")
    dataset = load_dataset("slake-cp", ROOT)
    assert server.requested_names == ["train.json", "test.json", "val.json", "imgs.zip"]
    expected_count = sum(row["image_id"] > 0 for row in make_slake_rows(TRAIN_IDS))
    assert len(dataset.train) == expected_count < 200
    val = dataset.make_splits(0.1)["val"]
    assert val.name == "slake-cp val" and set(val.ids) <= set(VAL_IDS[40:])
    assert {"open", "closed"} < val.annotations.subset_masks.keys()
    assert val.annotations.normalizers is LENIENT_NORMALIZERS


def test_split_names_show_encoder_and_photos_are_encoded_once(server, monkeypatch):
    encoded_photos = install_fake_encoder(monkeypatch)
    run_command("data", "cpv2", "--encoder", "eye")
    names = [split.name for split in load_dataset("cpv2", ROOT).make_splits(0.1).values()]
    assert names[2] == "VQA-CP v2 test (eye features)"
    assert all("eye" in name for name in names)
    run_command("data", "v2", "--encoder", "eye")
    assert len(encoded_photos) == IMAGE_COUNT
    assert not list_requested_features(server)
    assert server.requested_names.count("train2014.zip") == 1
    run_command("data", "cpv2")
    assert load_dataset("cpv2", ROOT).encoder is None
    assert len(list_requested_features(server)) == 2
