"""A sitecustomize of the user's own, which grug's must not hide."""

MARK = "theirs ran"
