"""The public operations. Each checks its arguments once, then hands a job to a back end."""
