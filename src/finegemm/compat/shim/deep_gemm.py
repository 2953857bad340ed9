"""`finegemm run` puts this folder first on the path. Importing this module replaces it with finegemm's."""

from finegemm.compat import take_name

take_name()
