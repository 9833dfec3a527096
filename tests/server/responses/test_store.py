"""The store's bounds on bytes and age."""

import tracemalloc

from enginebox.server.responses.store import ResponseStore, StoredItem, StoredResponse


def response(size, inputs=()):
    return StoredResponse(b"{}", list(inputs), [StoredItem("item", bytes(size))])


def kept(store, names):
    return [name for name in names if store.get(name)]


def test_the_oldest_make_room_but_not_for_one_that_cannot_fit():
    store = ResponseStore(250_000, 60)
    assert all(store.put(name, response(100_000)) for name in "abc")
    assert not store.put("d", response(300_000))
    assert kept(store, "abcd") == ["b", "c"]
    store.delete("c")
    store.put("e", response(100_000))
    assert kept(store, "bce") == ["b", "e"]


def test_a_response_expires():
    now = [0]
    store = ResponseStore(1 << 20, 60, lambda: now[0])
    for now[0], name in [(0, "a"), (30, "b")]:
        store.put(name, response(1))
    now[0] = 60
    assert kept(store, "ab") == ["b"]


def test_shared_items_count_once_and_for_as_long_as_any_response_has_them():
    store, first = ResponseStore(150_000, 60), response(100_000)
    store.put("a", first)
    for name in "bc":
        store.put(name, response(10, first.items))
    assert kept(store, "abc") == ["a", "b", "c"]
    store.delete("a")
    store.put("d", response(100_000))
    assert kept(store, "bcd") == ["d"]


def test_small_responses_take_no_more_memory_than_the_limit():
    tracemalloc.start()
    store = ResponseStore(1 << 18, 60)
    for number in range(400):
        items = [StoredItem(f"msg_{number:040}{index}", b"%d" % number) for index in range(5)]
        store.put(f"resp_{number:040}", StoredResponse(b"%d" % number, items[:4], items[4:]))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 << 16 < used < 1 << 18
