from router.cache.changes import Clock
from router.cache.keys import Geometry
from router.cache.tree import PrefixTree
from router.protocol.prompt import pack_tokens


def test_the_path_of_the_same_key_follows_each_change_to_the_tree():
    tree, key = PrefixTree(Geometry(2), Clock()), pack_tokens(range(12))

    def blocks_found():
        return sum(end - begin for _, begin, end in tree.path_of(key, 6))

    assert blocks_found() == 0
    [(run, _, _)] = tree.walk(key, 2, tree.root, 0, grow=True)
    assert blocks_found() == 2
    assert tree.extend(run, 2, pack_tokens([4, 5]))
    assert blocks_found() == 3
    tree.path_of(key, 6, grow=True)
    assert blocks_found() == 6
    tree.prune(run)
    assert blocks_found() == 0
