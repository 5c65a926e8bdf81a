"""A `credential_process` that gives the keys in KEY and SECRET, but fails if it has just created the file FIRST."""

import json
import os
import sys

if not os.path.exists(os.environ["FIRST"]):
    open(os.environ["FIRST"], "x").close()
    sys.exit("the vault is sealed")
print(json.dumps({"Version": 1, "AccessKeyId": os.environ["KEY"], "SecretAccessKey": os.environ["SECRET"]}))
