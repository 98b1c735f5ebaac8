"""The versions of the installed packages that this process has imported."""

from __future__ import annotations

import sys

# These may keep their version behind a lazy attribute, or be installed from a checkout.
_FRAMEWORKS = ["torch", "tensorflow", "keras", "tf_keras", "numpy", "lightning", "pytorch_lightning"]
_FRAMEWORKS += ["transformers", "accelerate", "peft"]


def loaded() -> dict[str, str]:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _FRAMEWORKS}
    for name in sorted(name for name in list(sys.modules) if "." not in name and name[0] != "_" and name not in found):
        # Not getattr: asking a package for a version that it lacks can import more of it, or warn.
        names = getattr(sys.modules.get(name), "__dict__", {})
        if "-packages" in str(names.get("__file__")) and isinstance(names.get("__version__"), str):
            found[name] = names["__version__"]
    return {"python": sys.version.split()[0], **{name: str(version) for name, version in found.items() if version}}
