from .call import ChildDied as ChildDied
from .call import ChildTimedOut as ChildTimedOut
from .call import run_in_child as run_in_child
from .launch import prepare_children as prepare_children
from .launch import stop_children as stop_children
