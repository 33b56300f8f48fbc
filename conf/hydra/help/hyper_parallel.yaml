app_name: hyper-parallel
header: |
  hyper-parallel: packed, balanced, exactly resumable training batches.

  Usage: hyper-parallel [GROUP=CHOICE ...] [KEY=VALUE ...]      (in a checkout: python train.py ...)

    hyper-parallel                                              train a tiny model on demo data
    hyper-parallel data=indexed data.path=corpus/web launcher.nproc=2
    hyper-parallel train.resume=outputs/DATE/TIME               go on, with that run's settings
    hyper-parallel data=chat data.path=chats.jsonl model=pretrained model.name=NAME
    hyper-parallel task=plan data.path=corpus/web packing.seq_len=4096
    hyper-parallel -m packing=tight,greedy model=none           a sweep

  task=train     train a model; the default        task=inspect   show a rank's rows at a step
  task=plan      count what a run will do          task=verify    check a whole corpus
  task=prepare   tokenise files once               task=locate    find the steps that hold a document
  task=cache     list or prune the cache
footer: |
  The groups and examples are above. Add choices to see their options: data=chat task=plan --help.
  KEY=VALUE sets a key, +KEY=VALUE adds one, ++KEY=VALUE does either. A list is [a,b], with no spaces.
  Quote a path twice if it holds =, ~ or non-ASCII letters: data.path='"~/año=2024/a.jsonl"'.

    -m KEY=A,B              run each value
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
