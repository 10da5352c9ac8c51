"""The ops, one module a family. Importing a module registers its rules."""
