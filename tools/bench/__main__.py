from common.errors import command
from tools.bench import run

if __name__ == "__main__":
    command(run)()
