"""`tree_mask`. tests/rocm runs the same functions under emulation."""

import pytest
import torch
from caches import READERS, Batch, Paged, Server, check_paged, check_sequence, normal, same_bits

BF16 = torch.bfloat16
PARENTS = [None, 0, 0, 1, 2, 2, 4]


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


def random_mask(server, *shape):
    """Not a tree: a token may see later ones, and need not see itself."""
    return normal(*shape, dtype=torch.float32, device=server.device, seed=7) > 0


def path_to(node):
    return [] if node is None else [*path_to(PARENTS[node]), node]


def test_each_node_attends_as_if_its_path_were_the_whole_draft(server):
    cache, query = Paged(server.device, [131, 7]), normal(2, 7, 4, 64, dtype=BF16, device=server.device, std=4)
    tree = torch.tensor([[other in path_to(node) for other in range(7)] for node in range(7)]).to(server.device)
    out = server.attend(query, *cache.arguments, tree_mask=tree.expand(2, 7, 7))
    for index, earlier in enumerate([124, 0]):
        for node in range(7):
            seen, own = [*range(earlier), *(earlier + each for each in path_to(node))], slice(node, node + 1)
            check_sequence(query[index, own], cache.keys[index][seen], cache.values[index][seen], out[index, own], None)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_splits": 3}, {"window": (20, 0)}, {"window": (150, 2), "is_causal": False}, {"softcap": 9.0}],
    ids=str,
)
def test_packed_trees_of_different_sizes(server, keywords):
    batch = Batch(server, [(16, 260), (0, 9), (70, 150), (1, 1), (5, 3), (33, 33)], kv_heads=1, group=3)
    batch.check(tree_mask=random_mask(server, 125, 70), **keywords)


@pytest.mark.parametrize(
    "cache",
    [{"head_dim": 128, "dtype": torch.float16}, {"head_dim": 256}, {"dtype": torch.float8_e4m3fn},
     {"head_dim": 576, "value_dim": 512, "latent": True}],
    ids=str,
)  # fmt: skip
def test_trees_with_alibi_and_sinks_on_each_kind_of_cache(server, cache):
    batch = Batch(server, [(9, 133)], kv_heads=1, group=8, **cache)
    per_head = batch.query[0, :, 0].float()
    batch.check(tree_mask=random_mask(server, 9, 9), sinks=per_head, alibi_slopes=per_head.abs() / 32)


@pytest.mark.memcheck
@pytest.mark.parametrize("columns", [1, 4, 40])
def test_a_mask_with_fewer_or_more_columns_than_new_tokens(server, columns):
    Batch(server, [(6, 70), (2, 2)]).check(tree_mask=random_mask(server, columns, 8).T)


def test_a_row_that_its_mask_leaves_no_key(server):
    tree, query = random_mask(server, 2, 5, 5), normal(2, 5, 4, 64, dtype=BF16, device=server.device)
    tree[:, 2] = False
    out, lse = check_paged(server, query, Paged(server.device, [5, 6]), tree_mask=tree)
    assert (out[0, 2] == 0).all() and lse[0, :, 2].isneginf().all() and lse[1].isfinite().all()


def test_a_hidden_sibling_changes_no_bit(server):
    batch, tree = Batch(server, [(4, 132)]), torch.eye(4, dtype=torch.bool).to(server.device)
    before, _ = batch.attend(tree_mask=tree)
    for cache in batch.arguments[:2]:
        cache[batch.block_table[0, 8].item(), 0] *= 64  # the first of the new tokens
    after, _ = batch.attend(tree_mask=tree)
    assert same_bits(after[1:], before[1:]) and not torch.equal(after[0], before[0])
