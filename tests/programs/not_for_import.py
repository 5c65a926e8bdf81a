"""Stands in for a user's file that shares its name with a module that grug needs."""

raise SystemExit("this file is not for grug to import")
