"""Indexing all the token files of a path, and saying what the user should know of them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from hyper_parallel.data.errors import ConfigError, DataError
from hyper_parallel.data.indexed.token_file import TokenFile, TokenOptions
from hyper_parallel.data.indexed.token_index import TokenIndex, index_tokens
from hyper_parallel.data.listing import OnFault
from hyper_parallel.data.logger import warn_once
from hyper_parallel.data.progress import ProgressDisplay
from hyper_parallel.data.storage import Storage

_FILES_AT_ONCE = 8


def index_token_files(
    files: Sequence[TokenFile], options: TokenOptions, storage: Storage, on_fault: OnFault
) -> dict[TokenFile, TokenIndex]:
    """The index of each file that is whole and holds a document."""
    # Another split, or another corpus of data=gpt, may have the files that these options are for.
    advice = "Unset it, unless other files need it."
    if options.dtype is not None and not files:
        warn_once(f"data.token_dtype is not used for .bin/.idx pairs, whose .idx gives their dtype. {advice}")
    if options.eod_id is not None and not options.eod_has_other_use and all(file.ends for file in files):
        warn_once(f"data.eod_id is not used for files that have an index of their documents. {advice}")
    if not files:
        return {}
    indexes = {}
    pool = ThreadPoolExecutor(_FILES_AT_ONCE, "indexing")
    try:
        with ProgressDisplay(len(files)) as progress:
            futures = [pool.submit(index_tokens, file, options, storage) for file in files]
            for done, (file, future) in enumerate(zip(files, futures, strict=True)):
                progress.show(f"Indexing token files, once: {done:,} of {len(files):,}", done)
                try:
                    indexes[file] = future.result()
                except DataError as error:
                    on_fault(error)
    finally:
        pool.shutdown(cancel_futures=True)
    _check_together({file.tokens.path: index for file, index in indexes.items()}, options)
    return {file: index for file, index in indexes.items() if index.documents}


def _check_together(indexes: dict[str, TokenIndex], options: TokenOptions) -> None:
    scanned = {path: index.eods for path, index in indexes.items() if index.eods is not None and index.documents}
    if without := [path for path, eods in scanned.items() if not eods]:
        if len(without) == len(scanned):
            raise ConfigError(
                f"data.eod_id={options.eod_id} occurs nowhere in {_some(without)}. Check it and data.token_dtype, "
                "or set data.eod_id=none if the documents have no end token."
            )
        warn_once(
            f"data.eod_id={options.eod_id} does not occur in {_some(without)}. Check that one tokenizer wrote all."
        )
    if blank := [path for path, index in indexes.items() if not index.documents]:
        warn_once(f"There is no document in {_some(blank)}. Check that the job which wrote them finished.")
    if hollow := {path: index.empty for path, index in indexes.items() if index.empty}:
        warn_once(
            f"{sum(hollow.values()):,} documents are empty in {_some(list(hollow))}. "
            "Unless their texts were empty, an index is damaged: copy it again."
        )


def _some(paths: Sequence[str]) -> str:
    return paths[0] + f" and {len(paths) - 1:,} more files" * (len(paths) > 1)
