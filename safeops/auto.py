"""Import this to guard the whole process, as the `SAFEOPS_` variables say."""

from safeops import enable as _enable

_enable()
