"""Shows which module `sitecustomize` is."""

import sitecustomize

print(sitecustomize.MARK)
