"""The PyTorch operator `tessera::paged_attention`, which attends over a paged key-value cache.

The operator changes nothing. A model returns the new tokens' `entries_of`, and its caller stores
them in the pool once the call has succeeded. The eager kernel here serves as the reference.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pool: Tensor,
    table: Tensor,
    offset: int,
    *,
    scale: float,
    causal: bool = True,
    window: int = 0,
    chunk: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    kv_heads: int | None = None,
    value_size: int | None = None,
) -> Tensor:
    """Attends from each sequence's new tokens to its cached tokens, and to the new ones.

    The query, key, value and result are (token, head, feature), with the tokens of one sequence
    after those of another. Each head of the keys serves a run of consecutive query heads. A query
    that sees no key gives zeros.

    Args:
        key: None, like `value`, if only cached keys count, as in cross-attention. Then give
            `kv_heads`, and `value_size` if it is not the size of a key.
        pool: The cache, as (page, column, slot, unit). A token's entry is `pool[page, :, slot]`.
        table: For each sequence, its number of new tokens, its number of cached tokens, and its
            pages, padded with any valid page. New tokens take the positions after the cached ones.
        offset: Where this layer's keys start in a flattened entry. Its values follow them.
        causal: Hides the keys after a query's position.
        window: If not zero, hides the keys that are this far from a query, or farther.
        chunk: If not zero, cuts positions into chunks of this size, which do not see each other.
        softcap: If not zero, turns each scaled score `s` into `softcap * tanh(s / softcap)`.
        sinks: For each head, the score of one more key, whose value is zero.
        bias: A table (head, 2 * reach + 1) that is added to the capped scores. Its index is the
            key's position minus the query's, clamped to the reach, plus the reach.
    """
    if key is not None and value is not None:
        kv_heads, value_size = key.shape[1], value.shape[2]
    sizes = offset, kv_heads or query.shape[1], value_size or query.shape[2]
    options = float(scale), causal, window, chunk, float(softcap)
    return _operator(query, key, value, pool, table, sinks, bias, *sizes, *options)


def entries_of(keys_and_values: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Joins each layer's new keys and values, in that order, into one row for each token."""
    return torch.cat([x.flatten(1).to(dtype) for x in keys_and_values], 1)


def _check_table(table: Tensor, tokens: int, pool: Tensor) -> None:
    counts, lengths, pages = table[:, 0], table[:, 1], table[:, 2:]
    is_negative, room = (table < 0).any(), pages.shape[1] * pool.shape[2]
    if (
        is_negative
        or counts.sum() != tokens
        or (lengths > room).any()
        or (pages >= len(pool)).any()
    ):
        raise IndexError("the page table does not fit the tokens and the pool")


@torch.library.custom_op("tessera::paged_attention", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pool: Tensor,
    table: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    offset: int,
    kv_heads: int,
    value_size: int,
    scale: float,
    causal: bool,
    window: int,
    chunk: int,
    softcap: float,
) -> Tensor:
    _check_table(table, len(query), pool)
    wide, (_, heads, key_size) = torch.promote_types(query.dtype, torch.float32), query.shape
    result, first, unit = query.new_empty(len(query), heads, value_size), 0, pool.shape[3]
    sinks = query.new_full((heads,), -math.inf) if sinks is None else sinks

    def operand(pages: Tensor, length: int, start: int, size: int, new: Tensor | None) -> Tensor:
        """Returns a sequence's keys or values as (query head, position, feature)."""
        columns = pool[pages, start // unit : (start + kv_heads * size) // unit]
        x = columns.transpose(1, 2).reshape(-1, kv_heads, size)[:length].to(wide)
        x = x if new is None else torch.cat([x, new[tokens].to(wide)])
        return x.repeat_interleave(heads // kv_heads, 1).transpose(0, 1)

    for row in table:
        count, length = row[:2].tolist()
        tokens, first = slice(first, first + count), first + count
        keys = operand(row[2:], length, offset, key_size, key)
        values = operand(row[2:], length, offset + kv_heads * key_size, value_size, value)
        scores = scale * query[tokens].to(wide).transpose(0, 1) @ keys.mT
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        own = torch.arange(length, length + count, device=query.device)[:, None]
        other = torch.arange(keys.shape[1], device=query.device)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores = scores + bias[:, (other - own).clamp(-reach, reach) + reach]
        hidden = (other > own) & causal
        if window:
            hidden |= (other - own).abs() >= window
        if chunk:
            hidden |= other // chunk != own // chunk
        extra = sinks.to(wide)[:, None, None].expand(heads, count, 1)
        scores = torch.cat([scores.masked_fill(hidden, -math.inf), extra], 2)
        is_blind = scores.amax(2, keepdim=True) == -math.inf
        weights = scores.softmax(2).masked_fill(is_blind, 0)[..., :-1]
        result[tokens] = (weights @ values).transpose(0, 1)
    return result


@_operator.register_fake
def _(query: Tensor, *others: object) -> Tensor:
    value_size = others[8]
    assert isinstance(value_size, int)
    return query.new_empty(*query.shape[:2], value_size)
