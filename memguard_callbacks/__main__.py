import sys

from memguard_callbacks.cli import main

sys.exit(main())
