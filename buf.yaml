version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # As in Google's API guide: methods return the resource, and a nested enum has no prefix.
    - ENUM_VALUE_PREFIX
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
  ignore:
    # The standard health service, whose names are not ours to choose.
    - proto/grpc
    # TensorBoard's format, which is no API of ours and has no versions.
    - proto/tensorboard
