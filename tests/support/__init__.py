"""What the tests share: references, tables of cases and generators of programs."""
