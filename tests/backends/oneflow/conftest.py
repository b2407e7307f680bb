collect_ignore = ["installed"]  # these need OneFlow itself: `make test-oneflow` names the folder
