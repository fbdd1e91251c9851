"""The locations of the bundled resources, the cache directory and the state directory."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

# A wheel bundles conf/ and the demo dataset inside the package. A checkout has them under the repository root.
if (_PACKAGE_DIRECTORY / "conf").is_dir():
    RESOURCE_ROOT = _PACKAGE_DIRECTORY
    DEMO_DIRECTORY = RESOURCE_ROOT / "demo"
else:
    RESOURCE_ROOT = _PACKAGE_DIRECTORY.parents[1]
    DEMO_DIRECTORY = RESOURCE_ROOT / "data" / "01_raw" / "demo"


def get_cache_directory() -> Path:
    """Return `VPT_CACHE_DIR` if it is set, and otherwise the platform's user cache directory."""
    return Path(os.environ.get("VPT_CACHE_DIR") or platformdirs.user_cache_dir("vpt-pipeline"))


def get_state_directory() -> Path:
    """Return the private directory for locks and output markers, which must survive deletion of the cache."""
    directory = platformdirs.user_state_path("vpt-pipeline")
    with suppress(OSError):  # the caller reports the error when its own write fails
        create_private_directory(directory)
    return directory


def create_private_directory(path: Path) -> None:
    """Create `path` with access for its owner only, or restrict its permissions if it exists."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        path.chmod(0o700)
