# @package _global_
# Conversations with images, video and audio. tokenizer.name names the model's processor.
defaults:
  - _self_
  - /reader_options@data

data:
  type: null
  _target_: ${hp.builder:${.type},omni}
  path: null  # the record files (a glob keeps other text files out), a folder, URL or list; null: demo media
  split: null  # train, valid and test weights, such as [969,30,1]
  train_on: assistant  # or last, all
  pairs: false  # read pairs and rankings, as data=preference does
  keys: {}  # other column names, as under data=chat; also images, videos, audios and caption
  roles: {}  # other names of roles, as under data=chat
  on_unrendered: refuse  # or warn, error: as under data=chat
  special_tokens: auto  # or text, keep: as under data=chat
  template_date: "2025-01-01"  # as under data=chat
  template_options: null  # as under data=chat
  media_root: null  # the folder or URL under which relative paths lie; null: beside each record's file
  caption_prompt: ""  # what the user says in a record that has only media and a caption
  processor_options: {}  # replace the processor's saved settings: +data.processor_options.max_pixels=200704
  fps: 2.0  # video frames taken a second, and the rate of a list of frames; a part's own fps overrules it
  max_frames: 32  # spread over a video that would give more
  ignore_media_options: null  # keys of media parts to pass over, such as [detail]; any other is followed or refused
  max_pixels: 64000000  # a larger image or frame is a bad record
  max_seconds: 3600.0  # so is a longer video or sound
  allow_urls: false  # URL prefixes that records may name outside their own store, or true for any
  patch_cost: 0.25  # the encoder's work on a patch, in tokens' worth; about the encoder's parameters over the decoder's
  second_cost: 12.0  # and on a second of audio
  dummy_media: false  # add a loss-free medium to a micro-batch that lacks one, for sharded encoders
  input_token_ids: {}  # modality -> token or id, for a data_transform with no processor
  output_token_ids: {}  # modality -> token or id, for a data_transform's output placeholders
  measure_workers: null  # processes of the measuring pass; null: one a core, up to 32. Remote media want more

packing:
  default_seq_len: 2048  # one image under SmolVLM's own settings takes up to about 1,150 tokens
