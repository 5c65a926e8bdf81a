"""`grug drill`: runs a config once unbroken and once with faults, and compares the two.

`schedule` chooses the faults from a seed, and `runs` makes both runs. The controller asks for each fault in turn, and
the victim's supervisor delivers it. `results` reads what they cost from the runs' own records.
"""
