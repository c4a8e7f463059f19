import itertools

from export_pipeline.transforms.traversal import reachable


def test_each_item_comes_once_and_nearest_first():
    edges = {"a": "bc", "b": "da", "c": "d", "d": "", "e": "a"}
    assert "".join(reachable("aa", edges.get)) == "abcd"


def test_items_that_cannot_be_hashed_go_by_their_key():
    loop = [[], []]
    loop.append(loop)
    assert len(list(reachable([loop], iter, key=id))) == 3


def test_an_endless_graph_is_walked_only_as_far_as_it_is_asked():
    assert list(itertools.islice(reachable([0], lambda n: [n + 1]), 5000))[-1] == 4999
