import os

from paceline.calls.call import perform
from paceline.job.plan import RUN_FOLDER_VARIABLE
from paceline.store.folder import Folder
from paceline.store.runs import RunFolder

if __name__ == "__main__":
    run = RunFolder(Folder.at(os.environ[RUN_FOLDER_VARIABLE]))
    perform(run, run.plan().launch, int(os.environ["RANK"]))
