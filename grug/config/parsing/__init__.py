"""From files and overrides to checked values.

`sources` finds the files and follows `extends`. `document` parses each into nodes of text with their line numbers,
and `overrides` splits the command line's words into keys and text. `reader` then walks the nodes along the schema:
`kinds` says what each field's type hint means, and `scalars` converts the text. A value's type always comes from
the schema and never from YAML's guess, so `1.10` and `no` stay text where text is expected.
"""
