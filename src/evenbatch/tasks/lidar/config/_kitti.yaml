# PointPillars for KITTI's three classes. It fits mmdet3d's checkpoints for them.
class_names: [Pedestrian, Cyclist, Car]
model:
  type: VoxelNet
  data_preprocessor:
    type: Det3DDataPreprocessor
    voxel: true
    voxel_layer:
      point_cloud_range: &range [0, -39.68, -3, 69.12, 39.68, 1]
      voxel_size: &cell [0.16, 0.16, 4]
      max_num_points: 32
      max_voxels: [16000, 40000]
  voxel_encoder: {type: PillarFeatureNet, point_cloud_range: *range, voxel_size: *cell}
  middle_encoder: {type: PointPillarsScatter, in_channels: 64, output_shape: [496, 432]}
  backbone: {type: SECOND, in_channels: 64, out_channels: &widths [64, 128, 256]}
  neck: {type: SECONDFPN, in_channels: *widths, out_channels: [128, 128, 128]}
  bbox_head:
    type: Anchor3DHead
    num_classes: 3
    in_channels: 384
    feat_channels: 384
    assign_per_class: true
    anchor_generator:
      type: AlignedAnchor3DRangeGenerator
      ranges: [&people [0, -39.68, -0.6, 69.12, 39.68, -0.6], *people, [0, -39.68, -1.78, 69.12, 39.68, -1.78]]
      sizes: [[0.8, 0.6, 1.73], [1.76, 0.6, 1.73], [3.9, 1.6, 1.56]]
      rotations: [0, 1.57]
      reshape_out: false
    loss_cls: {type: mmdet.FocalLoss, use_sigmoid: true}
  train_cfg:
    pos_weight: -1
    assigner:
      - &small
        type: Max3DIoUAssigner
        iou_calculator: {type: BboxOverlapsNearest3D}
        pos_iou_thr: 0.5
        neg_iou_thr: 0.35
        min_pos_iou: 0.35
      - *small
      - {<<: *small, pos_iou_thr: 0.6, neg_iou_thr: 0.45, min_pos_iou: 0.45}
  test_cfg: {nms_pre: 100, score_thr: 0.1, use_rotate_nms: true, nms_thr: 0.01, max_num: 50}
test_dataloader:
  dataset:
    data_prefix: {pts: training/velodyne_reduced}
    pipeline:
      - {type: LoadPointsFromFile, coord_type: LIDAR, load_dim: 4, use_dim: 4}
      - {type: PointsRangeFilter, point_cloud_range: *range}
      - {type: Pack3DDetInputs, keys: [points]}
