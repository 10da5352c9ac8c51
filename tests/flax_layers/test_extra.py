import importlib
import sys

import pytest

from jaxrules._flax.extra import needs_flax


@pytest.mark.parametrize("module", ["jaxrules.nnx", "jaxrules.linen"])
def test_without_flax_the_import_names_the_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"{module} needs Flax.*jaxrules\[flax\]"):
        importlib.import_module(module)


def test_another_missing_module_is_not_blamed_on_flax(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(ModuleNotFoundError, match="msgpack"), needs_flax("jaxrules.nnx"):
        importlib.import_module("msgpack")
