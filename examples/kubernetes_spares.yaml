# Three nodes and a spare, with the rendezvous in a pod of its own, so that any node may be lost.
# Set the image, and give each job its own names and --rdzv-id. Delete all three objects afterwards.
apiVersion: v1
kind: Service
metadata:
  name: train-rendezvous
spec:
  selector: {app: train-rendezvous}
  ports: [{port: 29400}]
---
apiVersion: v1
kind: Pod
metadata:
  name: train-rendezvous
  labels: {app: train-rendezvous}
spec:
  containers:
    - name: store
      image: my-training-image
      command:
        - python
        - -c
        - |
          import signal, torch.distributed as dist
          store = dist.TCPStore("localhost", 29400, is_master=True, wait_for_workers=False)
          signal.pause()
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 4  # one more than --nnodes
  backoffLimit: 10  # a pod that fails is replaced, and the new one is the next spare
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command: [adjourn, run]
          args:
            - --nnodes=3
            - --nproc-per-node=gpu
            - --rdzv-backend=c10d
            - --rdzv-endpoint=train-rendezvous:29400
            - --rdzv-id=train
            - --max-restarts=10
            - train.py
          resources:
            limits: {nvidia.com/gpu: 8}
