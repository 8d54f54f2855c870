"""The registry of built-in data sets: their downloads, split readers and settings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from common.datasets.download import RemoteFile
from common.datasets.fields import FieldNames
from common.datasets.input_files import InputFile
from common.datasets.splits import add_vqa_ce_subsets, read_id_mask, read_split
from data import Split

VQA_URL = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
GENB_URL = "https://raw.githubusercontent.com/chojw/genb/9994b5e/util"
LXMERT_URL = "https://nlp.cs.unc.edu/data/lxmert_data"
VQA_CE_URL = "https://github.com/cdancette/detect-shortcuts/releases/download/v1.0"
GQA_URL = "https://nlp.stanford.edu/data/gqa"
GQA_OOD_URL = "https://raw.githubusercontent.com/gqa-ood/GQA-OOD/3853e11/data"
COCO_URL = "http://images.cocodataset.org/zips"
CEDO_URL = "https://raw.githubusercontent.com/bvyih3/CEDO/0420292a4b193640bd2e242a0171719fc1e5a071"
SLAKE_URL = "https://huggingface.co/datasets/BoKelvin/SLAKE/resolve/a9083ce6c34ac3ffb17671a605962924d8a8f9e9"
GLOVE_URL = "https://huggingface.co/stanfordnlp/glove/resolve/main"
VQA_SAMPLE_URL = "https://raw.githubusercontent.com/timbmg/NLP1-2017-VQA/76323e9eaf561e6562463bfb1983fae16db4efc8"
COCO_LABELS_URL = "https://github.com/ultralytics/assets/releases/download/v0.0.0"
DIGESTS = {
    "vqa_questions_train.gzip": "8145e6378c4019f7835fcb9b20a0a115930e89783f7c9aa79a60eae89db2c41d",
    "vqa_questions_valid.gzip": "ea54fcc66ef3ece04c9f46ac83daa8e22a3f20a123e5bb75b275427f764218be",
    "vqa_questions_test.gzip": "14d030b0ffadca31e61ac3a3e6b2977331b461e257105483df3202b4a164bbba",
    "vqa_annotatons_train.gzip": "457435882537cedfec09672cf342831f08dde8d6baad5ad2052e96e91cfe6d98",
    "vqa_annotatons_valid.gzip": "eb102dee80b553a4e706e0205c49d4ec85fe1983db317ec6154aca5b630f92c4",
    "vqa_annotatons_test.gzip": "d652e158e709fe95e5836b2b251e02e3419c97ddbf5baf8a2a85e8508bc26cb3",
    "qid2type_cpv1.json": "360b94668152ade1a28cb0b39e2dd53f5de2268dbd4b1e33bf3750f92c532208",
    "qid2type_cpv2.json": "fc54787ca19616270e474e7a0365f7763e951e47",
    "ood_testdev_head.json": "0ecf2818e374aca2d34743a03416b926ace0a7f18ab4fcca6cfb356f44e7a665",
    "ood_testdev_tail.json": "4730b5daccc02058e652c7a129a42341a929aaeab048c16e855828d98a1e3674",
    "train.json": "524285a708b21dd6e55190d37db36a3d5f06e3a6d58d55b955b7eb1b9301e2ff",
    "test.json": "d7f6b3ec027113f134d214724023b302b3bd1eb0266740382d721ba2ae10d6f7",
    "val.json": "127e0450b7ce50e8cb4aa9164b5667fc5a1b3ed33d79ba49edb8dae47563c788",
}
RemoteFiles = tuple[RemoteFile, ...]
SplitReader = Callable[[list[InputFile], FieldNames], list[Split]]


def read_paired_splits(files: list[InputFile], field_names: FieldNames) -> list[Split]:
    """`files` are the train and test questions, then the train and test annotations."""
    return [
        read_split("train", [files[0]], [files[2]], field_names),
        read_split("test", [files[1]], [files[3]], field_names),
    ]


def _read_vqa_cp(
    files: list[InputFile], field_names: FieldNames, is_sample: bool = False
) -> list[Split]:
    """`files` are VQA's question files, as many annotation files, and VQA-CP's test ids."""
    half = len(files) // 2
    questions = read_split("train", files[:half], files[half:-1], field_names)
    is_test = read_id_mask(questions.ids, files[-1], allow_unknown_ids=is_sample)
    return [questions.take(~is_test), questions.take(is_test, "test")]


def _read_vqa_ce(files: list[InputFile], field_names: FieldNames) -> list[Split]:
    """`files` are those of `read_paired_splits`, then VQA-CE's two id lists."""
    train, test = read_paired_splits(files, field_names)
    return [train, add_vqa_ce_subsets(test, *files[4:])]


def _read_gqa_ood(files: list[InputFile], field_names: FieldNames) -> list[Split]:
    """`files` are GQA's train questions, then GQA-OOD's head and tail."""
    return [
        read_split("train", files[:1], [], field_names),
        read_split("test", files[1:], [], field_names),
    ]


def _read_one_file_per_split(files: list[InputFile], field_names: FieldNames) -> list[Split]:
    split_names = ("train", "test", "val")
    return [read_split(name, [file], [], field_names) for name, file in zip(split_names, files)]


class Benchmark(NamedTuple):
    """The settings of one data set. The defaults apply to a user's data."""

    title: str = ""  # default: its name
    test_name: str = ""  # default: "TITLE test"
    question_files: RemoteFiles = ()
    read_splits: SplitReader = _read_one_file_per_split  # receives `question_files`, in order
    original_file_names: tuple[str, ...] = ()  # if all exist, they replace `question_files`
    split_sizes: tuple[int | None, ...] = ()  # published question counts of train, test and val
    fields: tuple[str, ...] = ()  # in the syntax of --fields
    features: RemoteFiles = ()
    excluded_pattern: str = "^$"  # matches the names of feature files of other images
    priority_marker: str = ""  # the feature file with this in its name resolves duplicate ids
    photos: RemoteFiles = ()
    glove: RemoteFiles = ()
    normalizers_name: str = "own"  # a key of store.NORMALIZERS_BY_NAME
    tokenizer_rule: str = "any script"  # a key of data.CLEANING_RULES
    min_count: int | None = None  # default: derived from the size of train
    uses_paper_settings: bool = False
    uses_coco_boxes: bool = False  # the features are COCO's labels, so a small network suffices
    is_vqa_or_gqa: bool = False  # published transformers were pretrained on these questions


def _make_small_remotes(base_url: str, *names: str) -> RemoteFiles:
    return tuple(
        RemoteFile(f"{base_url}/{name}", name, 0.002, DIGESTS.get(name, "")) for name in names
    )


def _make_vqa_remotes(prefix: str) -> RemoteFiles:
    """Return the train and val questions, then the train and val annotations."""
    remotes = []
    for kind, stem in ("Questions", "OpenEnded_mscoco"), ("Annotations", "mscoco"):
        for split in ("Train", "Val"):
            name = f"{prefix}{stem}_{split.lower()}2014_{kind.lower()}.json"
            remotes.append(RemoteFile(f"{VQA_URL}/{prefix}{kind}_{split}_mscoco.zip", name, 0.02))
    return tuple(remotes)


def _list_vqa_cp_file_names(version: str) -> tuple[str, ...]:
    return tuple(
        f"vqacp_{version}_{split}_{kind}.json"
        for kind in ("questions", "annotations")
        for split in ("train", "test")
    )


def _make_lxmert_remotes(directory: str, **gigabytes_by_stem: float) -> RemoteFiles:
    return tuple(
        RemoteFile(f"{LXMERT_URL}/{directory}/{stem}_obj36.zip", f"{stem}_obj36.tsv", gigabytes)
        for stem, gigabytes in gigabytes_by_stem.items()
    )


_PAPER_BASE = Benchmark(
    features=_make_lxmert_remotes("mscoco_imgfeat", train2014=17, val2014=8),
    excluded_pattern="gqa|test201[45]",
    photos=(
        RemoteFile(f"{COCO_URL}/train2014.zip", "COCO_train2014_000000000009.jpg", 13),
        RemoteFile(f"{COCO_URL}/val2014.zip", "COCO_val2014_000000000042.jpg", 6),
    ),
    glove=(RemoteFile(f"{GLOVE_URL}/glove.6B.zip", "glove.6B.300d.txt", 0.9),),
    normalizers_name="official",
    min_count=9,
    tokenizer_rule="genb",
    uses_paper_settings=True,
    is_vqa_or_gqa=True,
)
_CPV2 = _PAPER_BASE._replace(
    test_name="VQA-CP v2 test",
    question_files=_make_vqa_remotes("v2_") + _make_small_remotes(GENB_URL, "qid2type_cpv2.json"),
    read_splits=_read_vqa_cp,
    original_file_names=_list_vqa_cp_file_names("v2"),
    split_sizes=(438_183, 219_928),
)
_CPV2_BOXES = _CPV2._replace(
    features=(RemoteFile(f"{COCO_LABELS_URL}/coco2017labels.zip", "000000000025.txt", 0.05),),
    photos=(),
    glove=(),
    tokenizer_rule="any script",
    uses_paper_settings=False,
    uses_coco_boxes=True,
)
_SAMPLE_FILE_NAMES = [name for name in DIGESTS if name.endswith(".gzip")]  # "annotatons" [sic]
BENCHMARKS = {
    "cpv2": _CPV2,
    "cpv2-boxes": _CPV2_BOXES,
    "cpv1": _CPV2._replace(
        test_name="VQA-CP v1 test",
        question_files=_make_vqa_remotes("") + _make_small_remotes(GENB_URL, "qid2type_cpv1.json"),
        original_file_names=_list_vqa_cp_file_names("v1"),
        split_sizes=(244_547, 125_314),
    ),
    "v2": _PAPER_BASE._replace(
        test_name="VQA v2 val",
        question_files=_make_vqa_remotes("v2_")
        + _make_small_remotes(VQA_CE_URL, "counterexamples.json", "hard.json"),
        read_splits=_read_vqa_ce,
        split_sizes=(443_757, 214_354),
    ),
    "gqa": _PAPER_BASE._replace(
        test_name="GQA-OOD testdev",
        question_files=(
            RemoteFile(f"{GQA_URL}/questions1.2.zip", "train_balanced_questions.json", 1.5),
            *_make_small_remotes(GQA_OOD_URL, "ood_testdev_head.json", "ood_testdev_tail.json"),
        ),
        read_splits=_read_gqa_ood,
        split_sizes=(None, 2_796),
        features=_make_lxmert_remotes("vg_gqa_imgfeat", vg_gqa=29.9, gqa_testdev=0.1),
        excluded_pattern=r"COCO_|(train|val|test)201[457]|^(train|val)+36\.|_faster_rcnn_genome",
        priority_marker="testdev",
        photos=(),
        normalizers_name="exact",
        min_count=1,
    ),
    "minicp": _CPV2_BOXES._replace(
        test_name="",
        question_files=_make_small_remotes(f"{VQA_SAMPLE_URL}/data", *_SAMPLE_FILE_NAMES)
        + _CPV2.question_files[-1:],
        read_splits=partial(_read_vqa_cp, is_sample=True),
        original_file_names=(),
        split_sizes=(),
    ),
    "slake-cp": Benchmark(
        question_files=_make_small_remotes(
            f"{CEDO_URL}/data/slake-cp", "train.json", "test.json", "val.json"
        ),
        split_sizes=(3_843, 2_137, 1_053),
        fields=("image_id=img_name",),
        photos=(RemoteFile(f"{SLAKE_URL}/imgs.zip", "source.jpg", 0.2),),
    ),
    "demo": Benchmark(title="demo (synthetic)"),
}


def get_benchmark(name: str) -> Benchmark:
    """Return the registry entry, or the settings for a user's data set."""
    return BENCHMARKS.get(name, Benchmark())
