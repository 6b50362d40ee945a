"""What the notebooks call. Only ``publishing.publish`` is meant for users' own notebooks."""

import warnings

# A download's progress line (rich) and some models' imports (tqdm) ask for ipywidgets, which we do not need.
warnings.filterwarnings("ignore", ".*ipywidgets", module="rich|tqdm")
