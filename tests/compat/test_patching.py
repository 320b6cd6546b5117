"""The table of patches, the functions that apply it, and its page in the manual."""

import gc
import itertools
import logging
import weakref
from types import SimpleNamespace

import pytest

from mmext.compat import patching
from mmext.compat.patch_table import PATCHES
from mmext.compat.patching import applied_patches, apply_patch, patch, undo_patch
from tests.compat.patch_page import PAGE, current_page

ROW = "legacy_format"  # It lists an attribute named `load`.


class Loader:
    @classmethod
    def load(cls):
        return cls


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_patches_end_in_any_order(order):
    owner = SimpleNamespace(load="own")
    handles = {value: patch(ROW, owner, load=value) for value in range(3)}
    for value in order:
        assert owner.load == max(handles)
        handles[value].close()
        handles.pop(value).close()
    assert owner.load == "own"


def test_a_class_and_an_instance_are_left_as_they_were():
    before, loader = vars(Loader)["load"], Loader()
    with patch(ROW, Loader, load=1), patch(ROW, loader, load=2):
        assert (Loader.load, loader.load) == (1, 2)
    assert vars(Loader)["load"] is before
    assert vars(loader) == {}


def test_another_librarys_later_patch_stays():
    owner = SimpleNamespace(load="own")
    with patch(ROW, owner, load="ours"):
        owner.load = "theirs"
        with patch(ROW, owner, load="ours again"):
            pass
    assert owner.load == "theirs"


def test_a_lasting_patch_is_applied_and_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(patching, "_applied", [])
    owner = SimpleNamespace(load="own")
    with caplog.at_level(logging.INFO, "mmext.compat"):
        apply_patch(ROW, owner, load="first")
        apply_patch(ROW, owner, load="second")
    assert (owner.load, applied_patches()) == ("first", [ROW])
    assert caplog.messages == ["Patch legacy_format: torch.load"]
    undo_patch(ROW)
    assert owner.load == "own"


def test_an_attribute_that_the_row_or_the_owner_lacks_is_refused():
    owner = SimpleNamespace(load="own", save="own")
    with pytest.raises(KeyError, match="Add save to the row 'legacy_format'"):
        patch(ROW, owner, load="ours", save="ours")
    assert owner.load == "own"
    with pytest.raises(AttributeError, match="load"):
        patch(ROW, SimpleNamespace(), load="ours")


def test_a_patch_that_is_never_undone_does_not_keep_its_owner_alive():
    loader = Loader()
    loader.handle = patch(ROW, loader, load=loader.__repr__)
    alive = weakref.ref(loader)
    del loader
    gc.collect()
    assert alive() is None


def test_the_manual_shows_the_table():
    page = PAGE.read_text("utf-8")
    assert page == current_page(), "Run `python -m tests.compat.patch_page`."
    assert all(f"| `{key}` |" in page for key in PATCHES)
