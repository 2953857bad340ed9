from finegemm.cli import app

app(prog_name="finegemm")
