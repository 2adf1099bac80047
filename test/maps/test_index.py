from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import safetensors.numpy
from ground_support import FORMAT_1

from agcosplace_ros.maps import index as index_module
from agcosplace_ros.maps.index import Index, compute_binary_codes, estimate_descriptor_centre
from agcosplace_ros.maps.storage.format_1 import INDEX_FILE, VIEWS_FILE, Format1Storage


@pytest.fixture(params=[0, 10_000], ids=["staged", "exact"])
def search_method(request, monkeypatch):
    monkeypatch.setattr(index_module, "MAX_EXACT_ENTRY_COUNT", request.param)
    monkeypatch.setattr(index_module, "MIN_SHORTLIST", 100)


def make_index(descriptors, entry_views):
    centre = estimate_descriptor_centre([descriptors])
    codes = compute_binary_codes(descriptors, centre)
    return Index(
        np.array(entry_views), codes, descriptors @ centre, centre, descriptors.__getitem__
    )


@pytest.fixture(scope="module")
def descriptors():
    """With a large common component, as the views of one kind of ground have."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(5000, 24)) @ rng.normal(size=(24, 160)) + 6 * rng.normal(size=160)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f4")


def test_the_shortlist_holds_the_exact_best_views(descriptors, search_method):
    index = make_index(descriptors[50:], range(4950))
    for query in descriptors[:50]:
        similarities = descriptors[50:] @ query
        views, found = zip(*index.search(query, 3), strict=True)
        assert list(views) == np.argsort(-similarities)[:3].tolist()
        assert found == pytest.approx(similarities[list(views)], abs=1e-5)
    assert sorted(view for view, _ in index.search(query, 9000)) == list(range(4950))


@pytest.mark.parametrize("count", [0, 10, 3000])
def test_a_search_of_some_views_ranks_only_those(count, descriptors, search_method):
    views = np.random.default_rng(count).permutation(np.arange(1, 5000))[:count]
    found = make_index(descriptors, range(5000)).search(descriptors[0], 2, views)
    expected = views[np.argsort(-descriptors[views] @ descriptors[0])[:2]]
    assert [view for view, _ in found] == expected.tolist()


def test_a_photo_is_found_once_by_the_nearer_of_its_two_descriptors(search_method):
    other, other_rotated, tile, photo, photo_rotated = entries = np.eye(5, dtype="f4")
    index = make_index(entries, [1, 1, 2, 0, 0])
    query = 0.8 * other_rotated + 0.48 * other + 0.36 * tile
    assert index.search(query, 2) == [(1, pytest.approx(0.8)), (2, pytest.approx(0.36))]
    assert index.search(photo, 9)[0] == index.search(photo_rotated, 9, [2, 0])[0] == (0, 1)
    assert len(index.search(photo, 9)) == 3


@pytest.mark.parametrize("recipe", ["Flat", "PCA32,SQ8", "PCA32,IVF4,SQ8"])
def test_each_kind_of_format_1_index_is_read(recipe, descriptors, tmp_path):
    stored = faiss.index_factory(160, recipe)
    stored.train(descriptors[:400])
    paths = {name: FORMAT_1 / "map" / name for name in (VIEWS_FILE, "blocks.sqlite")}
    paths[INDEX_FILE] = tmp_path / INDEX_FILE
    view_count = len(safetensors.numpy.load_file(paths[VIEWS_FILE])["level"])
    stored.add(descriptors[: view_count + 2])
    faiss.write_index(stored, str(paths[INDEX_FILE]))
    manifest = SimpleNamespace(get_verified_path=lambda _, name: paths[name])
    manifest.get_member_path = manifest.get_verified_path
    index = Format1Storage(tmp_path, manifest).index
    for entry in range(view_count + 2):
        best = entry % view_count, pytest.approx(1, abs=0.02)
        assert index.search(descriptors[entry], 3)[0] == best
