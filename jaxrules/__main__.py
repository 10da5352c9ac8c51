import sys

from jaxrules._cli import main

sys.exit(main())
