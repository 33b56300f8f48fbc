app_name: hyper-parallel
header: |
  hyper-parallel: packed, balanced, exactly resumable training batches.

  Usage: hyper-parallel [GROUP=CHOICE ...] [KEY=VALUE ...]      (in a checkout: python train.py ...)

    hyper-parallel                                              train a tiny model on demo data
    hyper-parallel data=indexed data.path=corpus/web launcher.nproc=2
    hyper-parallel data=indexed data.path=corpus/web train.resume=outputs/DATE/TIME
    hyper-parallel data=chat data.path=chats.jsonl model=pretrained model.name=NAME
    hyper-parallel task=plan data.path=corpus/web packing.seq_len=4096
    hyper-parallel -m packing=tight,greedy model=none           a sweep
footer: |
  KEY=VALUE sets a key, +KEY=VALUE adds one, ++KEY=VALUE does either. Quote a path that holds =, ~ or non-ASCII
  letters twice: "data.path='año=2024/a.jsonl'". Add choices before --help to see their options: data=chat --help.

    --cfg job --resolve     print the config and do nothing
    --config-dir FOLDER     also take choices from your own folder
    --hydra-help            Hydra's other flags
    HYDRA_FULL_ERROR=1      show a traceback with an error
template: |
  ${hydra.help.header}
  == Groups ==

  $APP_CONFIG_GROUPS
  == Options ==

  $CONFIG
  ${hydra.help.footer}
