"""The operators of `ai.onnx.ml` that scale, encode and select features, and `TfIdfVectorizer`."""

from collections.abc import Sequence

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.ml_scores import as_rows, table
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.onnx.values import RowMaps
from tessera_tvm.frontends.ops import indexing, padding, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import constant, dtype, emit, rank, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Value, is_float, numel


def _by_feature(values: Sequence[float], x: Value) -> Value:
    return sizes.align(table(values, dtype(x)), shape(x), "a table of features")


@converts("ai.onnx.ml::ArrayFeatureExtractor")
def extract(x: Value, indices: Value) -> Value:
    x = shapes.unsqueeze(x, 0) if rank(x) == 1 else x
    return indexing.take(x, shapes.flatten(indices), rank(x) - 1, wrap=False)


@converts("ai.onnx.ml::Binarizer")
def binarize(x: Value, *, threshold: float = 0.0) -> Value:
    return P.cast(P.gt(P.cast(x, "float64"), threshold), dtype(x))


@converts("ai.onnx.ml::Scaler")
def scale_features(x: Value, *, offset: Sequence[float], scale: Sequence[float]) -> Value:
    x = x if dtype(x) == "float64" else P.cast(x, "float32")
    return P.cast(P.mul(P.sub(x, _by_feature(offset, x)), _by_feature(scale, x)), "float32")


@converts("ai.onnx.ml::Normalizer")
def normalize(x: Value, *, norm: str = "MAX") -> Value:
    rows = as_rows(x)
    match choice("norm", norm, "MAX", "L1", "L2"):
        case "MAX":
            size = reduce("max", rows, [1], True)
        case "L1":
            size = reduce("sum", emit(R.abs(rows)), [1], True)
        case _:
            size = emit(R.sqrt(reduce("sum", P.mul(rows, rows), [1], True)))
    return shapes.reshape(P.div(rows, P.where(P.eq(size, 0), 1, size)), shape(x))


@converts("ai.onnx.ml::Imputer")
def impute(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    missing = replaced_value_float if is_float(dtype(x)) else replaced_value_int64
    values = imputed_value_floats if is_float(dtype(x)) else imputed_value_int64s
    is_missing = P.ne(x, x) if np.isnan(missing) else P.eq(x, missing)
    return P.where(is_missing, _by_feature(values, x), x)


@converts("ai.onnx.ml::FeatureVectorizer")
def vectorize(*inputs: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    columns: list[Value] = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = (
            as_rows(x)
            if rank(x) < 3
            else as_rows(shapes.reshape(x, (shape(x)[0], numel(shape(x)[1:]))))
        )
        rows = padding.pad(rows, [(0, 0), (0, width - shape(rows)[1])], "constant", 0)
        columns.append(sizes.conform(rows, (shape([*columns, rows][0])[0], width), "an input"))
    return shapes.concat(columns, 1)


@converts("ai.onnx.ml::OneHotEncoder")
def one_hot(x: Value, *, cats_int64s: Sequence[int], zeros: int = 1) -> Value:
    hot = P.eq(shapes.unsqueeze(P.cast(x, "int64"), -1), table(cats_int64s, "int64"))
    if not zeros:
        sizes.require(reduce("max", hot, [-1]), "a category is not among those of the encoder")
    return P.cast(hot, "float32")


def _given(tensor: Value | None, floats: Sequence[float], integers: Sequence[int]) -> np.ndarray:
    known = None if tensor is None else constant_value(tensor)
    if known is None and not (floats or integers):
        raise Unsupported("with keys or values that are not numbers")
    return np.array(floats or integers, "f" if floats else np.int64) if known is None else known


@converts("ai.onnx.ml::LabelEncoder", since=2)
def encode(
    x: Value,
    *,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_tensor: Value | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_tensor: Value | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Value | None = None,
) -> Value:
    """The last of equal keys wins, and a key that is NaN matches any NaN."""
    keys, values = (
        _given(keys_tensor, keys_floats, keys_int64s),
        _given(values_tensor, values_floats, values_int64s),
    )
    default = _given(default_tensor, [default_float] * (values.dtype.kind == "f"), [default_int64])
    keys, last = np.unique(keys[::-1], return_index=True)  # sorted, with one NaN at the end
    choices = constant(np.append(values[::-1][last], default.astype(values.dtype)))
    known, flat = constant(keys.astype(dtype(x))), shapes.flatten(x)
    place = P.minimum(sorting.search_sorted(known, flat), len(keys) - 1)
    found = indexing.lookup(known, place, 0)
    is_equal = R.logical_or(P.eq(found, flat), R.logical_and(P.ne(found, found), P.ne(flat, flat)))
    return shapes.reshape(
        indexing.lookup(choices, P.where(is_equal, place, len(keys)), 0), shape(x)
    )


@converts("ai.onnx.ml::ZipMap")
def zip_map(
    x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> RowMaps:
    keys: tuple[int | str, ...] = (*classlabels_int64s, *classlabels_strings)
    rows = as_rows(x)
    return RowMaps(sizes.conform(rows, (shape(rows)[0], len(keys)), "the scores"), keys)


@converts("TfIdfVectorizer")
def count_ngrams(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Value:
    """Compares each n-gram of the pool with the tokens at each position and stride."""
    rows, counts = as_rows(x, "int64"), []
    for size, pool in enumerate(np.split(np.array(pool_int64s), ngram_counts[1:]), 1):
        grams = pool.reshape(-1, size)
        total = shapes.full((shape(rows)[0], len(grams)), 0, "float32")
        is_counted = min_gram_length <= size <= max_gram_length and len(grams)
        for stride in range(1, 2 + max_skip_count * (size > 1)) if is_counted else ():
            places = P.add(shapes.iota(shape(rows)[1], 1), constant(stride * np.arange(size)))
            tokens = indexing.lookup(rows, P.minimum(places, shape(rows)[1] - 1), 1)
            same = P.eq(shapes.unsqueeze(tokens, 1), constant(grams[:, None]))
            found = reduce("min", emit(R.logical_and(same, P.lt(places, shape(rows)[1]))), [3])
            total = P.add(total, reduce("sum", P.cast(found, "float32"), [2]))
        counts.append(total)
    width = max(ngram_indexes) + 1
    if len(set(ngram_indexes)) != len(ngram_indexes):
        raise Unsupported("with n-grams that share an index")
    sources = np.full(width, len(ngram_indexes))
    sources[list(ngram_indexes)] = range(len(ngram_indexes))
    result = shapes.concat(counts, 1)
    if choice("mode", mode, "TF", "IDF", "TFIDF") != "TF":
        result = P.minimum(result, 1) if mode == "IDF" else result
        result = P.mul(result, _by_feature(weights, result)) if weights else result
    result = indexing.lookup(
        padding.pad(result, [(0, 0), (0, 1)], "constant", 0), constant(sources), 1
    )
    return shapes.reshape(result, (*shape(x)[:-1], width))
