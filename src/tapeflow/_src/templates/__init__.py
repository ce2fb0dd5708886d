"""Work that is done once for many sizes: guards, and the patterns that native code fills in."""
