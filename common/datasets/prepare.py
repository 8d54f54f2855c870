"""Prepares a data set: download, read the questions, convert the features, write the store."""

import shutil
import sys

from common.datasets import features, photos, store
from common.datasets.benchmarks import BENCHMARKS, get_benchmark, read_paired_splits
from common.datasets.custom_splits import read_custom_splits
from common.datasets.defaults import get_default_min_count, get_default_scale
from common.datasets.discovery import DiscoveredFiles
from common.datasets.download import RemoteFile, download_file, get_partial_size
from common.datasets.features import FeatureStore
from common.datasets.fields import parse_field_names
from common.datasets.glove import read_glove
from common.datasets.input_files import InputFile, close_archives
from common.datasets.options import PrepareOptions
from common.datasets.prepare_features import compute_feature_rms, match_features, prepare_features
from common.errors import CorruptFileError, InputError, sanitize_text
from common.storage.digests import compute_file_digests
from common.storage.files import lock_directory
from data import Split, word_list
from eval import EXACT_NORMALIZERS

CONVERTED_SIZE_RATIO = 0.75  # size of float16 features relative to their zip archive
OVERHEAD_GIGABYTES = 0.2


def prepare_dataset(options: PrepareOptions, confirm_download: bool = False) -> None:
    """Prepare `options.name` under `options.root`, reusing finished downloads and conversions."""
    _check_options(options)
    benchmark = get_benchmark(options.name)
    remotes = benchmark.question_files + benchmark.features + benchmark.photos + benchmark.glove
    retryable_paths = {options.downloads_directory / remote.name for remote in remotes}
    with lock_directory(options.root, wait=True):
        while True:
            try:
                return _prepare_once(DiscoveredFiles(options), confirm_download)
            except CorruptFileError as error:
                if error.path not in retryable_paths:
                    raise
                print(f"{error.path} is corrupt, so it is downloaded again", flush=True)
                retryable_paths.remove(error.path)
                close_archives()
                error.path.unlink()


def _check_options(options: PrepareOptions) -> None:
    directory = options.input_directory
    if directory and not directory.is_dir():
        raise InputError(f"--from {directory} is not a directory; pass the one with the files")
    if options.name == "demo" and (directory or options.train or options.test):
        raise InputError("demo is the name of the synthetic data set; choose another name")
    if not (directory or options.train or options.test or options.name in BENCHMARKS):
        names = ", ".join(BENCHMARKS)
        raise InputError(f"{options.name} is not one of {names}; add --from DIRECTORY")


def _prepare_once(discovered: DiscoveredFiles, confirm_download: bool) -> None:
    question_remotes = discovered.benchmark.question_files
    if question_remotes:
        _report_download_size(discovered, confirm_download)
    # The questions are validated before the long downloads begin.
    remotes = [remote for remote in discovered.missing_downloads if remote in question_remotes]
    discovered = _download_files(discovered, remotes)
    splits, question_files = _read_splits(discovered)
    _check_split_sizes(discovered, splits)
    splits[0] = _drop_unanswered(splits[0], discovered.options.name)
    discovered = _download_files(discovered, discovered.missing_downloads)
    _write_prepared_dataset(discovered, splits, question_files + discovered.glove_files)


def _estimate_gigabytes(discovered: DiscoveredFiles) -> tuple[float, float]:
    """Return the size of the missing downloads, and the disk space that preparing needs."""
    options = discovered.options
    download_size = sum(
        remote.gigabytes - get_partial_size(remote, options.downloads_directory) / 1e9
        for remote in discovered.missing_downloads
    )
    converted_paths = options.root.glob(f"{features.FEATURES_DIRECTORY}/*/features.npy")
    converted_size = sum(path.stat().st_size for path in converted_paths) / 1e9
    local_paths = {file.path for file in discovered.image_files}
    local_size = sum(path.stat().st_size for path in local_paths) / 1e9
    feature_remotes = () if options.requests_photos else discovered.benchmark.features
    published_size = sum(remote.gigabytes for remote in feature_remotes)
    archive_size = min(published_size, local_size + download_size)
    conversion_size = max(CONVERTED_SIZE_RATIO * archive_size - converted_size, 0)
    return max(download_size, 0), download_size + conversion_size + OVERHEAD_GIGABYTES


def _report_download_size(discovered: DiscoveredFiles, confirm_download: bool) -> None:
    """Print what a benchmark needs. Raise if the disk is too full or the user declines."""
    options = discovered.options
    download_size, disk_size = _estimate_gigabytes(discovered)
    amount = f"{download_size:.1f} GB" if download_size >= 1 else f"{1000 * download_size:.0f} MB"
    message = (
        f"{options.name} needs about {amount} of downloads and {disk_size:.1f} GB of disk "
        f"under {options.root}"
    )
    free_size = shutil.disk_usage(options.root).free / 1e9
    if disk_size > free_size:
        hint = "free disk space or choose another --root"
        raise InputError(f"{message}, but {free_size:.1f} GB is free; {hint}")
    if not confirm_download:
        print(message, flush=True)
        return
    print(f"{message}; continue? [y/N]", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError(f"{options.name} is not prepared, and nothing was downloaded")


def _download_files(discovered: DiscoveredFiles, remotes: list[RemoteFile]) -> DiscoveredFiles:
    """Download `remotes`, and return the files that exist afterward."""
    options = discovered.options
    benchmark = discovered.benchmark
    for remote in remotes:
        print(f"downloading {remote.name}", flush=True)
        try:
            download_file(remote, options.downloads_directory, options.mirror)
        except InputError as error:
            message = str(error)
            if remote in benchmark.features and benchmark.photos:
                message += f". Or use the photos: add --encoder {photos.DEFAULT_ENCODER}"
            raise InputError(message) from None
    return DiscoveredFiles(options) if remotes else discovered


def _read_splits(discovered: DiscoveredFiles) -> tuple[list[Split], list[InputFile]]:
    """Return train, test and any val, and their files."""
    benchmark = discovered.benchmark
    field_names = parse_field_names([*benchmark.fields, *(discovered.options.fields or [])])
    benchmark_files = discovered.benchmark_question_files
    if benchmark_files:
        is_original = benchmark_files[0].name in benchmark.original_file_names
        read_splits = read_paired_splits if is_original else benchmark.read_splits
        return read_splits(benchmark_files, field_names), benchmark_files
    return read_custom_splits(discovered, field_names)


def _check_split_sizes(discovered: DiscoveredFiles, splits: list[Split]) -> None:
    for split, expected_size in zip(splits, discovered.benchmark.split_sizes):
        if expected_size not in (None, len(split)):
            raise InputError(
                f"{discovered.options.name} {split.name} has {expected_size:,} questions, but "
                f"these files contain {len(split):,}; download them again, or prepare them under "
                "another name"
            )


def _drop_unanswered(train: Split, dataset_name: str) -> Split:
    if train.annotations is None:
        hint = "specify the annotated file"
        raise InputError(f"every training answer of {dataset_name} is blank; {hint}")
    is_answered = train.annotations.is_answered
    if is_answered.all():
        return train
    print(f"{(~is_answered).sum():,} training questions have no answer and are excluded")
    return train.take(is_answered)


def _drop_blank_image_ids(split: Split, skip_missing: bool) -> Split:
    is_blank = split.image_ids == ""
    if not is_blank.any():
        return split
    if skip_missing and not is_blank.all():
        return split.take(~is_blank)
    hint = "fill it in" if is_blank.all() else "fill it in, or skip them with --skip-missing"
    raise InputError(
        f"{is_blank.sum():,} {split.name} questions have an empty image_id (such as question "
        f"{split.ids[is_blank.argmax()]}); {hint}"
    )


def _write_prepared_dataset(
    discovered: DiscoveredFiles, all_splits: list[Split], text_files: list[InputFile]
) -> None:
    options = discovered.options
    benchmark = discovered.benchmark
    for file in text_files:
        print("read", sanitize_text(file), flush=True)
    splits = [_drop_blank_image_ids(split, options.skip_missing) for split in all_splits]
    feature_metadata = prepare_features(splits, discovered)
    parts = list(feature_metadata["origins"])
    feature_store = FeatureStore(options.root, parts)
    splits = [match_features(split, feature_store, discovered) for split in splits]
    for path, reason in list(discovered.skipped_files.items())[:5]:
        print(sanitize_text(f"skipped {path} ({reason})"))

    train, test = splits[:2]
    rms = compute_feature_rms(feature_store, (train or test).image_ids)
    if rms == 0:
        raise InputError(f"{options.name}'s features are all zero in float16; extract them again")
    glove = {}
    if discovered.glove_files:
        questions = [question for split in splits for question in split.questions]
        vocabulary = word_list(questions, benchmark.tokenizer_rule)
        glove = read_glove(discovered.glove_files[0], vocabulary)
    is_exact = train.typed_annotations.normalizers is EXACT_NORMALIZERS
    metadata: store.Metadata = {
        **feature_metadata,
        "features": parts,
        "flags": options.format_flags(),
        "sources": compute_file_digests([file.path for file in text_files], options.root),
        "spelling": "exact" if is_exact else benchmark.normalizers_name,
        "min_count": options.min_count or benchmark.min_count or get_default_min_count(len(train)),
        "rms": rms,
        "scale": options.scale or get_default_scale(rms),
        "skipped": {
            split.name: len(original) - len(split)
            for original, split in zip(all_splits, splits)
            if len(split) < len(original)
        },
    }
    previous_metadata = store.list_prepared_datasets(options.root).get(options.name)
    store.write_dataset(options.root / options.name, metadata, splits, glove)
    replaced_parts = previous_metadata["features"] if previous_metadata else []
    store.remove_unused_features(options.root, replaced_parts)
