"""Compiled code that holds our checks imports this, so it runs in any process. Saved files rely on this name."""

from safeops._backends.torch.intercept import checked

checked.define()
