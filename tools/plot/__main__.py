from common.errors import command
from tools.plot import run

if __name__ == "__main__":
    command(run)()
