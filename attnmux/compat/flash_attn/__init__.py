"""The functions of flash-attn 2, served by attnmux. `install()` makes `import flash_attn` resolve to them."""

from attnmux.compat.flash_attn import bert_padding, flash_attn_interface
from attnmux.compat.flash_attn._install import VERSION as _VERSION
from attnmux.compat.flash_attn._install import install, uninstall
from attnmux.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = _VERSION
__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "uninstall",
]
