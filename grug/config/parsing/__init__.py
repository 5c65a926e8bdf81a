"""From files, overrides and objects to checked values, and between those and a config's objects.

`sources` finds the files and follows `extends` and `!include`. `document` parses each into nodes of text with their
line numbers, `overrides` splits the command line's words into keys and text, and `objects` makes nodes of Python
values. `reader` then walks one layer's nodes along the schema: `kinds` says what each field's type hint means, and
`scalars` converts the text. A value's type always comes from the schema and never from YAML's guess, so `1.10` and
`no` stay text where text is expected.

`completion` finishes the merged layers, with `variants` for choices and unions. `decoding` builds the objects, with
`members`, and `encoding` turns them back into JSON data. Only `draccus_types` calls draccus.
"""
