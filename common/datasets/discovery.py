"""Selects the input files of a data set, and lists a benchmark's missing downloads."""

import re

from common.datasets import store
from common.datasets.benchmarks import RemoteFiles, get_benchmark
from common.datasets.demo import write_demo
from common.datasets.download import RemoteFile
from common.datasets.feature_files import find_feature_sources
from common.datasets.input_files import (
    InputFile,
    SkippedFiles,
    describe_skipped_files,
    list_archive,
    list_directory,
    list_paths,
)
from common.datasets.options import PrepareOptions
from common.datasets.tables import SUFFIXES
from common.errors import InputError, format_items

BENCHMARK_IMAGE_ID_PATTERN = re.compile(r"n?\d+")  # COCO's and GQA's


def _select_unique(
    candidates: list[InputFile], role: str, hint: str = "move one to another directory"
) -> list[InputFile]:
    """Return at most one file. An extracted file replaces the archive that is beside it."""
    extracted_paths = {file.path for file in candidates if not file.is_compressed}
    files = [
        file
        for file in candidates
        if not (file.is_compressed and file.path.with_name(file.name) in extracted_paths)
    ]
    if len(files) > 1:
        raise InputError(f"both {files[0]} and {files[1]} could be {role}; {hint}")
    return files


class DiscoveredFiles:
    """The input files that exist for `options`, and the downloads that are still missing."""

    def __init__(self, options: PrepareOptions) -> None:
        self.options = options
        self.benchmark = get_benchmark(options.name)
        self.skipped_files: SkippedFiles = {}
        self.missing_downloads: list[RemoteFile] = []
        directory = options.input_directory
        if options.name == "demo":
            directory = write_demo(options.root / "_demo")
        self.local_files = list_directory(directory, self.skipped_files) if directory else []
        self.benchmark_question_files = self._find_benchmark_question_files()
        self.glove_files = self._find_glove_files()
        self.feature_source_metadata = self._read_feature_source_metadata()
        # Candidates for feature files or photos.
        self.image_files = [] if self.feature_source_metadata else self._find_image_files()

    def find_split_files(self, split_name: str) -> list[InputFile]:
        """Return the split's question file and any annotation file, by flag or by file name."""
        paths = getattr(self.options, split_name)
        if paths:
            files = [f for f in list_paths(paths, {}) if not f.member or f.name.endswith(SUFFIXES)]
            if not 1 <= len(files) <= 2:
                raise InputError(
                    f"--{split_name} takes a question file and an optional annotation file, "
                    f"not {format_items(files)}"
                )
            return files
        question_files = self._find_tables(split_name, [split_name, f"{split_name}_questions"])
        annotation_files = self._find_tables(split_name, [f"{split_name}_annotations"])
        if not question_files:
            return []
        directory = question_files[0].path.parent
        return question_files + [file for file in annotation_files if file.path.parent == directory]

    def _find_tables(self, split_name: str, stems: list[str]) -> list[InputFile]:
        names = [stem + suffix for stem in stems for suffix in SUFFIXES]
        files = [file for file in self.local_files if file.name.lower() in names]
        hint = f"specify the files with --{split_name}"
        return _select_unique(files, f"the {split_name} split", hint)

    def _find_local_files(self, name: str) -> list[InputFile]:
        return [file for file in self.local_files if file.name == name]

    def _list_download(self, remote: RemoteFile) -> list[InputFile]:
        """Return the extracted file or the download's members; if neither exists, record that."""
        for name in (remote.required_name, remote.name):
            path = self.options.downloads_directory / name
            if path.exists():
                return list_archive(path)
        self.missing_downloads.append(remote)
        return []

    def _find_published_files(self, remotes: RemoteFiles) -> list[InputFile]:
        """Return each remote's content, from the input directory or else from the downloads."""
        published_files = []
        for remote in remotes:
            files = self._find_local_files(remote.required_name) or self._list_download(remote)
            matches = [file for file in files if file.name == remote.required_name]
            if files and not matches:
                raise InputError(
                    f"{files[0].path} lacks {remote.required_name}; put that file beside it"
                )
            published_files += _select_unique(matches, remote.required_name)
        return published_files

    def _find_benchmark_question_files(self) -> list[InputFile]:
        if self.options.train or self.options.test:
            return []
        original_files = []
        for name in self.benchmark.original_file_names:
            original_files += _select_unique(self._find_local_files(name), name)
        if original_files and len(original_files) == len(self.benchmark.original_file_names):
            return original_files
        return self._find_published_files(self.benchmark.question_files)

    def _find_glove_files(self) -> list[InputFile]:
        if self.benchmark.glove:
            return self._find_published_files(self.benchmark.glove)
        files = [f for f in self.local_files if re.fullmatch(r"glove.*\.txt", f.name.lower())]
        preferred_files = [file for file in files if "300d" in file.name]
        return _select_unique(preferred_files or files, "the word vectors")

    def _read_feature_source_metadata(self) -> store.Metadata | None:
        """Return the metadata of the prepared data set that --features names, if it names one."""
        paths = self.options.features
        if paths and (paths[0] / store.PREPARED_FILE).exists():
            return store.read_metadata(paths[0])
        return None

    def _find_image_files(self) -> list[InputFile]:
        benchmark = self.benchmark
        paths = self.options.features or self.options.images
        if paths:
            return list_paths(paths, self.skipped_files)
        uses_features = benchmark.features and not self.options.requests_photos
        remotes = benchmark.features if uses_features else benchmark.photos
        absent_remotes = [
            remote for remote in remotes if not self._find_local_files(remote.required_name)
        ]
        files = [f for f in self.local_files if not re.search(benchmark.excluded_pattern, f.name)]
        is_replaceable = uses_features and not benchmark.uses_coco_boxes
        if absent_remotes and is_replaceable and self._has_custom_features(files):
            return files
        for remote in absent_remotes:
            files += self._list_download(remote)
        return files

    def _has_custom_features(self, files: list[InputFile]) -> bool:
        """Return whether `files` include features other than the benchmark's published files."""
        is_image_id = BENCHMARK_IMAGE_ID_PATTERN.fullmatch
        sources = find_feature_sources(files, is_image_id, self.skipped_files)
        published_names = tuple(remote.required_name for remote in self.benchmark.features)
        if not all(source.name.endswith(published_names) for source in sources):
            return True
        if self.skipped_files:
            raise InputError(
                f"{self.options.input_directory} may contain unreadable features, so none are "
                f"downloaded; repair or move them{describe_skipped_files(self.skipped_files)}"
            )
        return False
